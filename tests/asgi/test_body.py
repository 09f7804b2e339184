"""Limits on request bodies: read timeout, JSON depth, and total buffered size."""

import asyncio
import gc
import json
import weakref

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from gateway_middleware import GatewayMiddleware
from tests.support.asgi_client import AsgiRequest
from tests.support.clock import wait_until
from tests.support.formats import CHAT_PATH, make_chat_request, make_completion
from tests.support.gateway import make_auth_headers, make_chat_config

LARGE_BODY = json.dumps(make_chat_request("x" * 100_000)).encode()
TWO_BODY_BUFFER = {"max_buffered_bytes": 250_000}


class StalledRequest(AsgiRequest):
    """A request that sends `chunks` and never completes its body."""

    def __init__(self, gateway, chunks, path=CHAT_PATH, **headers):
        super().__init__(
            gateway.app, path, iter([*chunks, b"never sent"]), headers=make_auth_headers("alice") | headers
        )
        self._chunk_count = len(chunks)

    async def _receive(self):
        if self.read_chunk_count == self._chunk_count:
            await self._closed.wait()
        return await super()._receive()


@pytest.mark.parametrize(
    "chunks", [[], [b"{"], [LARGE_BODY[:-1]]], ids=["no bytes", "first byte", "all but last byte"]
)
async def test_stalled_body_returns_408_and_consumes_nothing(make_gateway, chunks):
    gateway = make_gateway({"service": {"qpm": 1}}, top_level={"body_timeout": 0.05})
    response = await StalledRequest(gateway, chunks)
    assert (response.status, response.error["code"], response.headers["connection"]) == (
        408,
        "body_timeout",
        "close",
    )
    assert asyncio.current_task().cancelling() == 0
    assert await gateway.count_admitted(2) == 1


async def test_body_timeout_applies_to_management_api(make_gateway, tmp_path):
    gateway = make_gateway(
        top_level={"body_timeout": 0.05, "admins": ["alice"], "storage": {"dir": str(tmp_path)}}
    )
    assert (await StalledRequest(gateway, [b"{"], "/gateway/api/services")).status == 408


async def test_body_timeout_does_not_abort_request_with_complete_body(make_gateway, model):
    gateway = make_gateway(top_level={"body_timeout": 0.05})
    release = asyncio.Event()
    model.enqueue_responses(make_completion().with_prefix(release))
    slow_request = await gateway.start_request(gateway.chat())
    assert (await StalledRequest(gateway, [])).status == 408
    release.set()
    assert (await slow_request).status == 200


async def test_cancellation_propagates_from_body_read(make_gateway):
    request = StalledRequest(make_gateway(), [b"{"]).start()
    await wait_until(lambda: request.read_chunk_count)
    request.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request
    assert request.status is None


def test_body_timeout_applies_on_successive_event_loops(make_gateway):
    gateway = make_gateway(top_level={"body_timeout": 0.05})

    async def send_stalled_request():
        return (await asyncio.wait_for(StalledRequest(gateway, []).start().task, 30)).status

    assert [asyncio.run(send_stalled_request()) for _ in range(2)] == [408, 408]


async def test_full_buffer_rejects_large_bodies_and_accepts_small_ones(make_gateway, model):
    gateway = make_gateway(top_level=TWO_BODY_BUFFER)
    release = asyncio.Event()
    model.enqueue_responses(make_completion().with_prefix(release))
    in_flight_request = await gateway.start_request(gateway.request(CHAT_PATH, LARGE_BODY))
    stalled_request = StalledRequest(gateway, [LARGE_BODY[:-1]]).start()
    await wait_until(lambda: stalled_request.read_chunk_count)

    rejected = await gateway.request(CHAT_PATH, LARGE_BODY)
    assert (rejected.status, rejected.error["code"], rejected.headers["retry-after"]) == (
        503,
        "overloaded",
        "1",
    )
    assert (await gateway.chat()).status == 200

    release.set()
    await in_flight_request
    assert (await gateway.request(CHAT_PATH, LARGE_BODY)).status == 200
    stalled_request.disconnect()
    await stalled_request


async def test_buffer_is_released_on_every_request_outcome(make_gateway, model):
    gateway = make_gateway(
        {"users": {"bob": {"tpm": 10}, "carol": {"qpm": 0}}},
        top_level={**TWO_BODY_BUFFER, "max_body_bytes": 150_000},
    )
    for _ in range(3):
        assert (await gateway.request(CHAT_PATH, LARGE_BODY, principal="bob")).status == 429
        assert (await gateway.request(CHAT_PATH, LARGE_BODY, principal="carol")).status == 403
        assert (await gateway.request(CHAT_PATH, iter([LARGE_BODY, LARGE_BODY]))).status == 413
        stalled_request = StalledRequest(gateway, [LARGE_BODY[:-1]]).start()
        await wait_until(lambda request=stalled_request: request.read_chunk_count)
        stalled_request.disconnect()
        await stalled_request
        model.enqueue_responses(make_completion().with_prefix(asyncio.Event()))
        cancelled_request = await gateway.start_request(gateway.request(CHAT_PATH, LARGE_BODY))
        cancelled_request.task.cancel()
        await asyncio.wait([cancelled_request.task])
        assert (await gateway.request(CHAT_PATH, LARGE_BODY)).status == 200


async def test_single_body_may_exceed_max_buffered_bytes(make_gateway):
    assert (
        await make_gateway(top_level={"max_buffered_bytes": 1000}).request(CHAT_PATH, LARGE_BODY)
    ).status == 200


def make_nested_body(depth):
    return b'{"model": "llama-4", "a": ' + b"[" * depth + b"]" * depth + b"}"


@pytest.mark.parametrize("path", [CHAT_PATH, "/ask"])
async def test_excessive_json_depth_returns_400_and_depth_500_is_accepted(make_gateway, model, path):
    gateway = make_gateway({"service": {"qpm": 1}}, paths=[path])
    response = await gateway.request(path, make_nested_body(1_000_000))
    assert (response.status, response.error["code"], model.request_count) == (400, "json_too_deep", 0)
    assert (await gateway.request(path, make_nested_body(500))).status == 200


def test_request_stored_in_its_own_state_is_garbage_collected():
    request_references = []

    async def store_request(request):
        request.state.request = request
        request_references.append(weakref.ref(request))
        return JSONResponse({})

    config = make_chat_config(route=["app", "fallback"], endpoints={"fallback": {"model": "small"}})
    app = GatewayMiddleware(Starlette(routes=[Route(CHAT_PATH, store_request, methods=["POST"])]), config)
    headers = make_auth_headers("alice")
    assert TestClient(app).post(CHAT_PATH, json=make_chat_request("Hi"), headers=headers).status_code == 200
    gc.collect()
    assert [reference() for reference in request_references] == [None]


async def test_timeout_error_from_the_server_is_not_reported_as_a_body_timeout(make_gateway):
    class FailingRequest(AsgiRequest):
        async def _receive(self):
            await asyncio.sleep(0)
            raise TimeoutError("from the server")

    with pytest.raises(TimeoutError, match="from the server"):
        await FailingRequest(make_gateway().app, CHAT_PATH, headers=make_auth_headers("alice"))
