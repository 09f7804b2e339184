import inspect
import json

import httpx
import pytest
from openai.types.chat import ChatCompletionMessage

from gateway_client import AsyncGatewayClient, GatewayClient, InvalidReplyError, Usage
from tests.client.responses import COMPLETION, URL, make_success

MESSAGES = [{"role": "user", "content": "Hello"}]


async def test_chat_sends_api_key_model_and_params(gateway, chat_route):
    chat_route.return_value = make_success()
    await gateway.chat("llama-4", MESSAGES, max_tokens=9, temperature=None)
    request = chat_route.calls.last.request
    assert json.loads(request.content) == {"model": "llama-4", "messages": MESSAGES, "max_tokens": 9}
    assert request.headers["authorization"] == "Bearer secret"
    assert request.headers["content-type"] == "application/json"
    assert request.extensions["timeout"]["read"] == 600


async def test_response_has_text_usage_and_endpoint(gateway, chat_route):
    chat_route.return_value = make_success({"x-gateway-endpoint": "shared", "x-gateway-overflow": "capacity"})
    response = await gateway.chat("llama-4", MESSAGES)
    assert (response.text, response.finish_reason, response.raw) == ("Hi", "stop", COMPLETION)
    assert (response.endpoint, response.overflow) == ("shared", "capacity")
    assert response.usage == Usage(input_tokens=12, output_tokens=5, cached_tokens=4)
    assert response.usage.total_tokens == 17


async def test_response_can_contain_only_tool_calls(gateway, chat_route):
    tool_call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    chat_route.respond(json={"choices": [{"message": {"content": None, "tool_calls": [tool_call]}}]})
    response = await gateway.chat("llama-4", MESSAGES)
    assert (response.text, response.usage, response.endpoint) == ("", None, None)
    assert [
        (tool_call.id, tool_call.function.name, tool_call.function.arguments)
        for tool_call in response.tool_calls
    ] == [("c1", "add", '{"a": 1}')]


async def test_content_parts_are_joined_without_reasoning(gateway, chat_route):
    parts = [
        {"type": "reasoning", "text": "Hmm"},
        {"type": "text", "text": "A"},
        {"type": "text", "text": "B"},
    ]
    chat_route.respond(json={"choices": [{"message": {"content": parts}}]})
    assert (await gateway.chat("llama-4", MESSAGES)).text == "AB"


@pytest.mark.parametrize("messages", ["Hello", iter(MESSAGES)], ids=["text", "iterator"])
def test_messages_accepts_string_or_iterable(chat_route, messages):
    chat_route.return_value = make_success()
    GatewayClient(URL).chat("llama-4", messages)
    assert json.loads(chat_route.calls.last.request.content)["messages"] == MESSAGES


def test_messages_accepts_openai_message_objects(chat_route):
    chat_route.return_value = make_success()
    GatewayClient(URL).chat("llama-4", [ChatCompletionMessage(role="assistant", content="Hi")])
    assert json.loads(chat_route.calls.last.request.content)["messages"] == [
        {"role": "assistant", "content": "Hi"}
    ]


@pytest.mark.parametrize("body", [b"<html>", b"[]", b"{}", b'{"choices": 3}', b'{"a": "\xff"}'])
async def test_invalid_completion_body_raises_invalid_reply_error(gateway, chat_route, body):
    chat_route.respond(content=body)
    with pytest.raises(InvalidReplyError):
        await gateway.chat("llama-4", MESSAGES)


async def test_chat_rejects_stream_param_and_names_chat_stream(gateway):
    with pytest.raises(ValueError, match="chat_stream"):
        await gateway.chat("llama-4", MESSAGES, stream=True)


async def test_request_sends_arbitrary_method_and_path(gateway, server):
    route = server.put("/things/1").respond(201, json={"ok": True})
    response = await gateway.request("PUT", "/things/1", json=[1], params={"a": 2, "b": None}, timeout=3)
    request = route.calls.last.request
    assert (response.status_code, response.json()) == (201, {"ok": True})
    assert (request.url.query, request.content, request.extensions["timeout"]["read"]) == (b"a=2", b"[1]", 3)


async def test_request_rejects_absolute_url(gateway):
    with pytest.raises(ValueError, match="Pass a path"):
        await gateway.request("GET", f"{URL}/v1/models")


async def test_request_rejects_body_that_cannot_be_resent(gateway):
    with pytest.raises(TypeError, match="sent again"):
        await gateway.request("POST", "/upload", content=iter([b"once"]))


def test_url_and_api_key_default_to_environment(monkeypatch, chat_route):
    monkeypatch.setenv("GATEWAY_URL", URL)
    monkeypatch.setenv("GATEWAY_API_KEY", "from-a-file\n")
    chat_route.return_value = make_success()
    GatewayClient().chat("llama-4", MESSAGES)
    assert chat_route.calls.last.request.headers["authorization"] == "Bearer from-a-file"


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_base_url_keeps_prefix_and_drops_v1_suffix(server, suffix):
    route = server.post("/team/v1/chat/completions").mock(return_value=make_success())
    GatewayClient(f"{URL}/team{suffix}").chat("llama-4", MESSAGES)
    assert "authorization" not in route.calls.last.request.headers


@pytest.mark.parametrize("url", [None, "localhost:8000", "ftp://localhost", "http://", "http://localhost:x"])
def test_missing_or_malformed_url_is_rejected(url):
    with pytest.raises(ValueError, match="URL"):
        GatewayClient(url)


def test_invalid_api_key_is_rejected_without_being_shown():
    with pytest.raises(ValueError, match="API key") as exc_info:
        GatewayClient(URL, "top\nsecret")
    assert "secret" not in str(exc_info.value)


def test_custom_transport_is_used():
    client = GatewayClient(URL, transport=httpx.MockTransport(lambda request: make_success()))
    assert client.chat("llama-4", MESSAGES).text == "Hi"


def test_operations_have_signature_and_docstring_of_ordinary_methods():
    sync_chat, async_chat = GatewayClient(URL).chat, AsyncGatewayClient(URL).chat
    assert list(inspect.signature(sync_chat).parameters) == [
        "model",
        "messages",
        "capacity",
        "max_wait",
        "params",
    ]
    assert sync_chat.__doc__ == async_chat.__doc__ is not None
    assert inspect.iscoroutinefunction(async_chat)
