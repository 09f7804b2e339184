import gzip
import importlib
import sys
from functools import partial

import anthropic
import httpx
import httpx2
import openai
import pytest

import gateway_client.httpx2
from gateway_client import AsyncGatewayClient, AsyncRetryTransport, GatewayClient, RetryPolicy, RetryTransport
from tests.client.responses import (
    COMPLETION,
    DENIAL_BODY,
    DONE_EVENT,
    RETRY_AFTER_1_MS,
    URL,
    ChunkedBody,
    make_delta,
    make_denial,
    make_success,
)

MESSAGES = [{"role": "user", "content": "Hello"}]
ANTHROPIC_MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Hi"}]}
THREE_ATTEMPTS = RetryPolicy(max_attempts=3, initial_backoff=0.001)


@pytest.fixture(params=["sync", "async"])
def post(request):
    """A function that posts through the sync or async transport, to a server that sends `responses`."""

    async def post(*responses):
        script = iter(responses)
        inner = httpx.MockTransport(lambda request: next(script))
        if request.param == "sync":
            with httpx.Client(transport=RetryTransport(inner, THREE_ATTEMPTS)) as client:
                return client.post(URL)
        async with httpx.AsyncClient(transport=AsyncRetryTransport(inner, THREE_ATTEMPTS)) as client:
            return await client.post(URL)

    return post


async def test_denial_is_closed_and_retried(post):
    body = ChunkedBody(b"Slow down")
    response = await post(httpx.Response(429, headers=RETRY_AFTER_1_MS, stream=body), make_success())
    assert (response.status_code, body.closed) == (200, True)


async def test_denial_with_truncated_body_is_retried(post):
    truncated = httpx.Response(
        429, headers=RETRY_AFTER_1_MS, stream=ChunkedBody(b"Slow", httpx.ReadError("reset"))
    )
    assert (await post(truncated, make_success())).status_code == 200


async def test_last_denial_is_returned_intact_when_attempts_are_exhausted(post):
    last = httpx.Response(
        429, headers={"content-encoding": "gzip"}, stream=ChunkedBody(gzip.compress(b"Last"))
    )
    response = await post(make_denial(), make_denial(), last)
    assert (response.status_code, response.text) == (429, "Last")
    assert response.elapsed is not None


def test_generator_body_is_resent_in_full(server):
    route = server.post("/upload").mock(side_effect=[make_denial(), make_success()])
    httpx.Client(transport=RetryTransport()).post(f"{URL}/upload", content=(chunk for chunk in (b"a", b"b")))
    assert [call.request.content for call in route.calls] == [b"ab", b"ab"]


def test_transport_raises_httpx_exceptions(server):
    server.get("/").side_effect = httpx.ConnectError
    with pytest.raises(httpx.ConnectError):
        httpx.Client(transport=RetryTransport(retry=THREE_ATTEMPTS)).get(URL)
    assert server.calls.call_count == 3


def make_sdk_client(client_class, **last_response):
    """Return an SDK client whose attempts get a connect error, a 429 and then `last_response`."""
    script = iter(
        [None, {"status_code": 429, "json": DENIAL_BODY, "headers": RETRY_AFTER_1_MS}, last_response]
    )

    def handle_request(request):
        if (response := next(script)) is None:
            raise httpx2.ConnectError("refused")
        return httpx2.Response(**response)

    inner = httpx2.MockTransport(handle_request)
    if client_class.__name__.startswith("Async"):
        http = httpx2.AsyncClient(transport=gateway_client.httpx2.AsyncRetryTransport(inner, THREE_ATTEMPTS))
    else:
        http = httpx2.Client(transport=gateway_client.httpx2.RetryTransport(inner, THREE_ATTEMPTS))
    return client_class(base_url=URL, api_key="secret", max_retries=0, http_client=http)


def test_openai_is_retried():
    response = make_sdk_client(openai.OpenAI, status_code=200, json=COMPLETION).chat.completions.create(
        model="m", messages=MESSAGES
    )
    assert response.choices[0].message.content == "Hi"


async def test_async_openai_streams_after_denial():
    client = make_sdk_client(
        openai.AsyncOpenAI, status_code=200, content=make_delta(content="Hi") + DONE_EVENT
    )
    stream = await client.chat.completions.create(model="m", messages=MESSAGES, stream=True)
    assert [chunk.choices[0].delta.content async for chunk in stream] == ["Hi"]


def test_openai_raises_its_error_when_attempts_are_exhausted():
    with pytest.raises(openai.RateLimitError) as exc_info:
        make_sdk_client(openai.OpenAI, status_code=429, json=DENIAL_BODY).chat.completions.create(
            model="m", messages=MESSAGES
        )
    assert exc_info.value.code == "rate_limit_exceeded"


def test_anthropic_is_retried():
    client = make_sdk_client(anthropic.Anthropic, status_code=200, json=ANTHROPIC_MESSAGE)
    assert client.messages.create(model="m", max_tokens=9, messages=MESSAGES).content[0].text == "Hi"


async def test_async_anthropic_raises_its_error_when_attempts_are_exhausted():
    client = make_sdk_client(anthropic.AsyncAnthropic, status_code=429, json=DENIAL_BODY)
    with pytest.raises(anthropic.RateLimitError, match="19,400"):
        await client.messages.create(model="m", max_tokens=9, messages=MESSAGES)


def test_missing_httpx2_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx2", None)
    monkeypatch.delitem(sys.modules, "gateway_client.httpx2")
    with pytest.raises(ImportError, match="pip install httpx2"):
        importlib.import_module("gateway_client.httpx2")


@pytest.mark.parametrize(
    ("owner", "transport", "expected_type"),
    [
        (RetryTransport, httpx2.HTTPTransport, "httpx.BaseTransport"),
        (RetryTransport, httpx.AsyncHTTPTransport, "httpx.BaseTransport"),
        (AsyncRetryTransport, httpx2.AsyncHTTPTransport, "httpx.AsyncBaseTransport"),
        (gateway_client.httpx2.RetryTransport, httpx.HTTPTransport, "httpx2.BaseTransport"),
        (gateway_client.httpx2.AsyncRetryTransport, httpx.AsyncHTTPTransport, "httpx2.AsyncBaseTransport"),
        (partial(GatewayClient, URL), httpx2.HTTPTransport, "httpx.BaseTransport"),
        (partial(GatewayClient, URL), httpx.AsyncHTTPTransport, "httpx.BaseTransport"),
        (partial(AsyncGatewayClient, URL), httpx2.AsyncHTTPTransport, "httpx.AsyncBaseTransport"),
    ],
)
def test_transport_of_wrong_type_is_rejected(owner, transport, expected_type):
    with pytest.raises(TypeError, match=rf"{expected_type}, and got httpx2?\.{transport.__name__}\."):
        owner(transport=transport())


@pytest.mark.parametrize(
    ("library", "other_library", "wrong_module", "correct_module"),
    [
        (httpx2, httpx, gateway_client, gateway_client.httpx2),
        (httpx, httpx2, gateway_client.httpx2, gateway_client),
    ],
)
async def test_retry_transport_in_other_library_client_names_correct_import(
    library, other_library, wrong_module, correct_module
):
    inner = other_library.MockTransport(lambda request: other_library.Response(200))
    with pytest.raises(TypeError, match=f"from {correct_module.__name__} import RetryTransport"):
        library.Client(transport=wrong_module.RetryTransport(inner)).get(URL)
    with pytest.raises(TypeError, match=f"from {correct_module.__name__} import AsyncRetryTransport"):
        await library.AsyncClient(transport=wrong_module.AsyncRetryTransport(inner)).get(URL)
