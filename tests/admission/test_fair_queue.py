"""Fair sharing of a primary's capacity among competing principals."""

import asyncio
import random

import pytest

from benchmarks.capacity import replay_requests
from benchmarks.replay import START_TIME, TraceRow
from gateway_middleware.limiter.counters import Grant
from gateway_middleware.testing import reset
from tests.admission.helpers import (
    PRICE,
    collect_endpoints,
    make_overflow_options,
    make_request,
    parametrize_persistent_stores,
    start_queued_request,
)
from tests.support.clock import wait_until

RESERVED_ENDPOINT = {"capacity": "reserved", "qpm": 1}


@pytest.mark.parametrize("capacity", [{"qpm": 60}, {"tpm": 9000}])
def test_burst_on_idle_endpoint_does_not_starve_low_volume_principal(capacity):
    """The burst consumes a minute's capacity in seconds, which is then released at once every minute."""
    rng = random.Random(0)
    requests = [
        (TraceRow(START_TIME + rng.uniform(0, 360), 100, 50), principal)
        for principal, count in (("heavy", 2400), ("light", 48))
        for _ in range(count)
    ]
    steady_outcomes = [
        outcome for outcome in replay_requests(requests, capacity, max_wait=5) if outcome.at >= 120
    ]
    light_overflows = [outcome.overflowed for outcome in steady_outcomes if outcome.principal == "light"]
    assert light_overflows.count(False) >= 0.8 * len(light_overflows)
    assert sum(not outcome.overflowed for outcome in steady_outcomes) >= 0.85 * 60 * 4


@pytest.fixture
def start_contended_gateway(start_gateway, clock):
    """A factory for a gateway whose capacity alice exhausted a minute ago, so that bob overflowed twice."""

    async def start(**service):
        gateway = await start_gateway(**make_overflow_options(qpm=10), max_wait=5, **service)
        assert (await collect_endpoints(gateway, 20)).count("ptu") == 10
        assert await collect_endpoints(gateway, 2, "bob") == ["shared"] * 2
        clock.advance(60)
        return gateway

    return start


@pytest.mark.parametrize("max_wait", [None, 0])
async def test_capacity_is_withheld_for_principal_below_fair_share(start_contended_gateway, max_wait):
    gateway = await start_contended_gateway()
    assert (await collect_endpoints(gateway, 20, max_wait=max_wait)).count("ptu") == 8
    assert await collect_endpoints(gateway, 3, "bob") == ["ptu", "ptu", "shared"]


async def test_withheld_capacity_is_released_when_unused(start_contended_gateway, clock):
    gateway = await start_contended_gateway()
    clock.advance(600)
    assert (await collect_endpoints(gateway, 20)).count("ptu") == 10


async def test_no_capacity_is_withheld_from_critical_principal(start_contended_gateway):
    gateway = await start_contended_gateway(critical=["alice"], headroom=0)
    assert (await collect_endpoints(gateway, 20)).count("ptu") == 10


async def test_reset_clears_fair_share_state(make_gateway):
    gateway = make_gateway(**make_overflow_options(qpm=10), max_wait=5)
    await collect_endpoints(gateway, 20)
    await collect_endpoints(gateway, 2, "bob")
    reset(gateway.app)
    assert (await collect_endpoints(gateway, 20)).count("ptu") == 10


async def test_capacity_header_does_not_bypass_queue_of_split(start_gateway, clock):
    endpoints = {"east": RESERVED_ENDPOINT, "west": {"qpm": 1}}
    gateway = await start_gateway(
        route=[{"east": 1, "west": 0}], endpoints=endpoints, max_wait=30, critical=["carol"], headroom=0
    )
    assert await collect_endpoints(gateway, 1, "erin") == ["east"]
    clock.advance(40)
    assert await collect_endpoints(gateway, 1, "erin") == ["west"]
    critical_request = await start_queued_request(make_request(gateway, "carol"))
    clock.advance(20)
    assert await collect_endpoints(gateway, 1, capacity="reserved") == ["capacity_exceeded"]
    assert (await critical_request).endpoint == "east"


@parametrize_persistent_stores
async def test_queued_request_without_budget_for_split_member_does_not_block_it(start_gateway, clock):
    gateway = await start_gateway(
        route=[{"east": 1, "west": 0}],
        endpoints={"east": RESERVED_ENDPOINT, "west": {"price": PRICE}},
        max_wait=30,
        top_level={"workspaces": {"lab": {"members": ["alice"], "budget": "0/day"}}},
    )
    assert await collect_endpoints(gateway, 1, "erin") == ["east"]
    clock.advance(50)
    unfunded_request = await start_queued_request(make_request(gateway))
    for max_wait in (0, None):
        response = await asyncio.wait_for(make_request(gateway, "bob", max_wait=max_wait).start(), 5)
        assert response.endpoint == "west"
    clock.advance(10)
    assert (await unfunded_request).endpoint == "east"


@pytest.mark.parametrize(("max_wait", "max_waiting"), [(0, 9), (3, 9), (None, 2)])
async def test_denial_retry_after_includes_queue_backlog(start_gateway, clock, max_wait, max_waiting):
    gateway = await start_gateway(endpoints={"app": {"qpm": 3}}, max_wait=30, max_waiting=max_waiting)
    for _ in range(3):
        await make_request(gateway, "erin")
        clock.advance(10)
    clock.advance(25)
    queued_requests = [await start_queued_request(make_request(gateway)) for _ in range(2)]
    denied = await make_request(gateway, max_wait=max_wait)
    assert (denied.error["code"], denied.retry_after) == ("capacity_exceeded", 25)
    for request, seconds in zip(queued_requests, (5, 10), strict=True):
        clock.advance(seconds)
        assert (await request).status == 200
    clock.advance(10)
    assert await collect_endpoints(gateway, 1, max_wait=0) == ["app"]


async def test_disconnect_during_store_acquire_consumes_nothing(start_gateway, clock, model):
    gateway = await start_gateway(**make_overflow_options(qpm=1), max_wait=30)
    await make_request(gateway, "erin")
    clock.advance(50)
    request, store = await start_queued_request(make_request(gateway)), gateway.app.gateway.store
    acquire = store.acquire

    async def acquire_and_disconnect(now, acquire_request):
        result = await acquire(now, acquire_request)
        if isinstance(result, Grant):
            request.disconnect()
            await asyncio.sleep(0.01)
        return result

    store.acquire = acquire_and_disconnect
    clock.advance(10)
    await wait_until(request.task.done)
    del store.acquire
    assert (model.request_count, await collect_endpoints(gateway, 1, "bob")) == (1, ["ptu"])
