"""End-to-end requests through the middleware, with a mock model as the wrapped app."""

import asyncio
import gzip
import logging
import re
from logging.handlers import BufferingHandler

from fuzz.targets import find_values, parse_lenient_json, register_target, split_into_chunks
from fuzz.targets.responses import BODIES, STREAMS
from tests.support.asgi_client import AsgiRequest
from tests.support.formats import CHAT_PATH, make_completion
from tests.support.gateway import GatewayHarness, make_chat_config
from tests.support.model import MockModel, ScriptedResponse

_LIMITS = {"default_user": {"qpm": 1, "tpm": 10**6}}
_SERVICES = {
    "big": {"models": ["big"], "limits": _LIMITS},
    "chat": {"limits": _LIMITS, "route": ["app", "fallback"]},
    "usage": {"models": ["metered"], "limits": _LIMITS, "route": ["metered", "fallback"]},
    "custom": {"paths": ["/ask"], "limits": _LIMITS},
}
_ENDPOINTS = {"fallback": {"model": "small"}, "metered": {"ask_usage": True}}
_SECRET = b"s3cr3t-pr0mpt"
_GATEWAY = GatewayHarness(
    make_chat_config(endpoints=_ENDPOINTS, top_level={"services": _SERVICES}),
    model=MockModel(make_completion()),
)
_LOOP = asyncio.new_event_loop()
_LOG_HANDLER = BufferingHandler(1000)
logging.getLogger("gateway_middleware").addHandler(_LOG_HANDLER)

_SSE_HEADER = b"content-type:text/event-stream"


def _make_seed(path, headers, body, response_headers, response_body):
    return b"|".join([path.encode(), headers, body, response_headers, response_body])


@register_target(
    _make_seed(CHAT_PATH, b"accept-encoding:br, gzip", b'{"model": "big", "messages": "@"}', b"", BODIES[0]),
    _make_seed(
        CHAT_PATH,
        b"x-gateway-capacity:shared",
        b'{"model": "big", "MODEL": "a", "stream": 1}',
        _SSE_HEADER,
        STREAMS[5],
    ),
    _make_seed(
        CHAT_PATH,
        b"x-gateway-max-wait:1",
        b'{"model": "metered", "stream": true, "n": "@"}',
        _SSE_HEADER,
        STREAMS[0],
    ),
    _make_seed(
        CHAT_PATH,
        b"",
        b'{"model": "metered", "stream": true}',
        _SSE_HEADER + b"\ncontent-encoding:gzip",
        b"~" + STREAMS[1],
    ),
    _make_seed(
        "/openai/deployments/chat/chat/completions", b"", b'{"model": "big"}', _SSE_HEADER, STREAMS[5]
    ),
    _make_seed(
        "/v1/responses",
        b"content-encoding:identity",
        b'{"previous_response_id": "@"}',
        _SSE_HEADER,
        STREAMS[3],
    ),
    _make_seed("/v1/models/g:generateContent", b"content-length:9", b'{"contents": "@"}', b"", BODIES[1]),
    _make_seed("/ask", b"x-api-key:a", b"@", b"content-type:text/plain", b"Hello"),
)
def handle_request(data):
    """Split `data` at `|` into the path, request headers, request body, response headers and response body.

    `@` in the request body is replaced by a secret prompt. A response body that starts with `~` is gzipped.
    """
    if data.count(b"|") >= 4:
        _LOOP.run_until_complete(_check_exchange(*data.split(b"|", 4)))


def _parse_headers(lines):
    """Return the headers in `lines` that an HTTP server would accept."""
    return [
        (name.decode(), value.decode("latin-1"))
        for name, value in re.findall(rb"([a-z-]+):([\t -~\x80-\xff]*)", lines)
    ]


async def _check_exchange(path, headers, body, response_headers, response_body):
    model = _GATEWAY.model
    body = body.replace(b"@", _SECRET)
    if response_body.startswith(b"~"):
        response_body = gzip.compress(response_body[1:], mtime=0)
    model.default = ScriptedResponse(
        split_into_chunks(response_body), headers=dict(_parse_headers(response_headers))
    )
    model.requests.clear()
    _GATEWAY.clock.advance(3600)
    _GATEWAY.app.gateway.reset()

    def send_request():
        request_headers = [*_parse_headers(headers), ("authorization", "Bearer alice-key")]
        return AsgiRequest(
            _GATEWAY.app,
            "/" + path.decode(errors="replace").removeprefix("/"),
            iter(split_into_chunks(body)),
            headers=request_headers,
        )

    response = await send_request()
    assert response.complete
    assert response.status < 500, response
    assert not _LOG_HANDLER.buffer, _LOG_HANDLER.format(_LOG_HANDLER.buffer[0])
    for name, value in response.headers.raw:
        assert not re.search(rb"[\0\r\n]|alice-key|" + _SECRET, name + value)
    if not model.requests:
        assert b"alice-key" not in response.body
        assert _SECRET not in response.body
        return
    upstream_request = model.requests[0]
    service, primary_path = upstream_request.scope.get("gateway.service"), upstream_request.path
    if service is None:
        assert not primary_path.endswith(CHAT_PATH)
        return
    if service != "usage" and response.status == 200:
        assert response.body == response_body
    if service == "chat" and not re.search("deployments|serving-endpoints|[gG]enerateContent", primary_path):
        assert "big" not in find_values(parse_lenient_json(upstream_request.body), "model")
    if response.endpoint == "fallback":
        assert (
            model.last_request.path.rpartition("/")[2].partition(":")[2]
            == primary_path.rpartition("/")[2].partition(":")[2]
        )
        assert model.last_request.path.endswith("/chat/completions") >= primary_path.endswith(
            "/chat/completions"
        )
    assert (await send_request()).status == 429
