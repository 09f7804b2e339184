import json

import httpx
import pytest

from gateway_client import (
    AsyncGatewayClient,
    GatewayClient,
    InvalidReplyError,
    PermissionDeniedError,
    StreamError,
    Usage,
)
from gateway_client.resources.chat_stream import StreamAccumulator
from tests.client.responses import (
    DENIAL_BODY,
    DONE_EVENT,
    URL,
    USAGE,
    make_delta,
    make_denial,
    make_event,
    make_stream_response,
    make_success,
)

STREAM_BODY = (
    b": keep-alive\n\n"
    + make_event({"choices": [], "prompt_filter_results": []})
    + make_delta(role="assistant", content="")
    + make_delta(content="Hé\u2028")
    + b'data: {"choices":\ndata: [{"delta": {"content": "llo"}}]}\n\n'
    + make_delta("stop")
    + make_event({"choices": [], "usage": USAGE})
    + DONE_EVENT
)


async def test_stream_yields_text_and_ends_with_usage_and_endpoint(gateway, chat_route):
    chat_route.return_value = make_stream_response(STREAM_BODY)
    stream = gateway.client.chat_stream("m", "Hello")
    assert await gateway.read_stream(stream) == ["Hé\u2028", "llo"]
    assert (stream.text, stream.finish_reason) == ("Hé\u2028llo", "stop")
    assert (stream.usage, stream.endpoint, stream.overflow) == (Usage(12, 5, 4), "shared", None)
    body = json.loads(chat_route.calls.last.request.content)
    assert (body["stream"], body["stream_options"]) == (True, {"include_usage": True})


async def test_usage_request_can_be_disabled(gateway, chat_route):
    chat_route.return_value = make_stream_response(STREAM_BODY)
    await gateway.read_stream(gateway.client.chat_stream("m", "Hello", stream_options=None))
    assert "stream_options" not in json.loads(chat_route.calls.last.request.content)


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n", b"\r"])
def test_stream_parses_identically_at_any_chunk_boundary(line_ending):
    body = STREAM_BODY.replace(b"\n", line_ending)
    responses = (make_stream_response(body[:offset], body[offset:]) for offset in range(len(body)))
    client = GatewayClient(URL, transport=httpx.MockTransport(lambda request: next(responses)))
    for _ in body:
        stream = client.chat_stream("m", "Hello")
        assert (list(stream), stream.usage) == (["Hé\u2028", "llo"], Usage(12, 5, 4))


async def test_usage_in_every_chunk_is_cumulative(gateway, chat_route):
    totals = [{"prompt_tokens": 7, "completion_tokens": 1}, {"prompt_tokens": None, "completion_tokens": 3}]
    chat_route.return_value = make_stream_response(
        *(make_event({"choices": [], "usage": usage}) for usage in totals), DONE_EVENT
    )
    stream = gateway.client.chat_stream("m", "Hello")
    await gateway.read_stream(stream)
    assert stream.usage == Usage(7, 3)


async def test_tool_call_fragments_are_merged(gateway, chat_route):
    fragments = [
        {"index": 0, "id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x"'}},
        {"index": 1, "id": "b", "type": "function", "function": {"name": "now", "arguments": "{}"}},
        {"index": 0, "function": {"arguments": ": 1}"}},
    ]
    chat_route.return_value = make_stream_response(
        *(make_delta(tool_calls=[fragment]) for fragment in fragments), DONE_EVENT
    )
    stream = gateway.client.chat_stream("m", "Hello")
    assert await gateway.read_stream(stream) == []
    tool_calls = [
        (tool_call.id, tool_call.function.name, tool_call.function.arguments)
        for tool_call in stream.tool_calls
    ]
    assert tool_calls == [("a", "add", '{"x": 1}'), ("b", "now", "{}")]


async def test_denied_stream_is_retried(gateway, chat_route):
    chat_route.side_effect = [make_denial(), make_stream_response(STREAM_BODY)]
    assert await gateway.read_stream(gateway.client.chat_stream("m", "Hello")) == ["Hé\u2028", "llo"]


async def test_error_status_is_raised_with_its_message(gateway, chat_route):
    chat_route.respond(403, json={"error": {"message": "Not yours."}})
    with pytest.raises(PermissionDeniedError, match="Not yours"):
        await gateway.read_stream(gateway.client.chat_stream("m", "Hello"))


@pytest.mark.parametrize(
    ("last_chunk", "code"),
    [
        (b"event: error\n" + make_event(DENIAL_BODY), "rate_limit_exceeded"),
        (make_event({"error": {"code": "overloaded"}}) + DONE_EVENT, "overloaded"),
        (httpx.ReadError("reset"), None),
        (b'data: {"choi', None),
        (b"", None),
    ],
    ids=["error event", "error chunk", "connection lost", "truncated event", "early close"],
)
async def test_stream_that_fails_midway_raises_and_is_not_retried(gateway, chat_route, last_chunk, code):
    chat_route.return_value = make_stream_response(make_delta(content="So far"), last_chunk)
    stream = gateway.client.chat_stream("m", "Hello")
    with pytest.raises(StreamError) as exc_info:
        await gateway.read_stream(stream)
    assert (exc_info.value.code, stream.text, chat_route.call_count) == (code, "So far", 1)


async def test_finish_reason_completes_stream_without_done_event(gateway, chat_route):
    chat_route.return_value = make_stream_response(make_delta("stop", content="All"))
    assert await gateway.read_stream(gateway.client.chat_stream("m", "Hello")) == ["All"]


async def test_non_streaming_response_raises_invalid_reply_error(gateway, chat_route):
    chat_route.return_value = make_success()
    with pytest.raises(InvalidReplyError, match="not an event stream"):
        await gateway.read_stream(gateway.client.chat_stream("m", "Hello"))


async def test_stream_can_only_be_read_once(gateway, chat_route):
    chat_route.return_value = make_stream_response(STREAM_BODY)
    stream = gateway.client.chat_stream("m", "Hello")
    await gateway.read_stream(stream)
    with pytest.raises(StreamError, match="read once"):
        await gateway.read_stream(stream)
    assert chat_route.call_count == 1


def test_breaking_out_of_loop_closes_response():
    response = make_stream_response(make_delta(content="One"), make_delta(content="Two"), DONE_EVENT)
    body = response.stream
    for _ in GatewayClient(URL, transport=httpx.MockTransport(lambda request: response)).chat_stream(
        "m", "Hello"
    ):
        assert not body.closed
        break
    assert body.closed


def test_with_opens_and_closes_response():
    response = make_stream_response(STREAM_BODY)
    body = response.stream
    with GatewayClient(URL, transport=httpx.MockTransport(lambda request: response)).chat_stream(
        "m", "Hi"
    ) as stream:
        assert (stream.endpoint, body.closed) == ("shared", False)
    assert body.closed


async def test_async_with_opens_and_closes_response():
    response = make_stream_response(STREAM_BODY)
    body = response.stream
    client = AsyncGatewayClient(URL, transport=httpx.MockTransport(lambda request: response))
    async with client.chat_stream("m", "Hello") as stream:
        assert (stream.endpoint, body.closed) == ("shared", False)
    assert body.closed


def test_deeply_nested_event_raises_invalid_reply_error():
    with pytest.raises(InvalidReplyError):
        list(StreamAccumulator()._feed_bytes(b"data: " + b"[" * 100_000 + b"\n\n"))
