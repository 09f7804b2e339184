"""Throttling of client addresses with repeated authentication failures."""

import asyncio
from types import SimpleNamespace

import pytest

from gateway_middleware import Principal
from tests.support.clock import wait_until
from tests.support.formats import CHAT_PATH, make_chat_request
from tests.support.gateway import GatewayHarness, make_chat_config


@pytest.fixture(autouse=True)
def delay(monkeypatch, clock):
    """Block each delay until `delay.elapsed` is set, and run the failure counter on `clock`."""
    delay = SimpleNamespace(elapsed=asyncio.Event(), seconds=[])

    async def sleep(seconds):
        delay.seconds.append(seconds)
        await delay.elapsed.wait()

    monkeypatch.setattr("gateway_middleware.auth.throttle.anyio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr("limits.storage.memory.time", SimpleNamespace(time=clock))
    return delay


@pytest.fixture
def send_attempt(make_gateway, delay):
    """Sends a request, by default with an invalid key, and returns it once it completes or is delayed."""

    async def send_attempt(address="127.0.0.1", principal="mallory", gateway=make_gateway()):  # noqa: B008
        initial_delay_count = len(delay.seconds)
        request = gateway.request(
            CHAT_PATH, make_chat_request(), principal=principal, client=(address, 1)
        ).start()
        await wait_until(lambda: request.task.done() or len(delay.seconds) > initial_delay_count)
        return request

    return send_attempt


async def test_401_is_delayed_one_second_after_ten_failures_per_minute(send_attempt, delay, clock):
    requests = [await send_attempt() for _ in range(12)]
    assert ([request.status for request in requests], delay.seconds) == ([401] * 10 + [None] * 2, [1, 1])
    delay.elapsed.set()
    delayed = await requests[-1]
    assert (delayed.status, delayed.headers, delayed.body) == (401, requests[0].headers, requests[0].body)
    clock.advance(60)
    assert ((await send_attempt()).status, delay.seconds) == (401, [1, 1])


async def test_valid_key_is_never_delayed_and_does_not_reset_failure_count(send_attempt):
    for _ in range(11):
        await send_attempt()
    assert [
        (await send_attempt(principal=principal)).status for principal in ("alice", "alice", "mallory")
    ] == [
        200,
        200,
        None,
    ]


async def test_other_addresses_and_requests_without_key_are_not_delayed(send_attempt):
    assert [(await send_attempt(principal=None)).status for _ in range(20)] == [401] * 20
    assert [(await send_attempt()).status for _ in range(11)] == [401] * 10 + [None]
    assert [(await send_attempt("127.0.0.2")).status, (await send_attempt(principal=None)).status] == [
        401,
        401,
    ]


async def test_ipv6_addresses_share_failure_count_per_64_prefix(send_attempt):
    assert [(await send_attempt(f"2001:db8::{index}")).status for index in range(11)][-2:] == [401, None]
    assert {(await send_attempt(f"::ffff:127.0.0.{index}")).status for index in range(20)} == {401}


async def test_connections_are_closed_beyond_max_delayed_responses(send_attempt, delay):
    requests = [await send_attempt() for _ in range(10 + 300)]
    assert (len(delay.seconds), requests[-1].status, requests[-1].headers["connection"]) == (
        256,
        401,
        "close",
    )
    assert (await send_attempt(principal="alice")).status == 200
    requests[10].task.cancel()
    await asyncio.sleep(0)
    assert (await send_attempt()).status is None


async def test_identify_function_401_counts_as_failure_and_403_does_not(send_attempt):
    async def identify(connection):
        return Principal("bob") if "authorization" in connection.headers else None

    gateway = GatewayHarness(make_chat_config(query=["alice"], top_level={"keys": {}}), identify=identify)
    assert {(await send_attempt(principal="bob", gateway=gateway)).status for _ in range(20)} == {403}
    assert [(await send_attempt(principal=None, gateway=gateway)).status for _ in range(11)] == [401] * 10 + [
        None
    ]
