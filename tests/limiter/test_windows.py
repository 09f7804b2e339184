"""Sliding windows, debt, and the eviction of per-principal state."""

import asyncio
import gc
import heapq
import random
import sys

import pytest

from gateway_middleware import Principal
from tests.support.formats import make_completion
from tests.support.gateway import GatewayHarness
from tests.support.model import MockModel


async def test_burst_before_a_minute_boundary_still_counts_after_it(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 10}})
    await gateway.chat()
    clock.advance(59)
    assert await gateway.count_admitted(20) == 9
    clock.advance(2)
    assert await gateway.count_admitted(20) == 1


async def test_capacity_is_not_refilled_gradually(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 60}})
    await gateway.count_admitted(60)
    clock.advance(59.99)
    assert await gateway.count_admitted(1) == 0
    clock.advance(0.02)
    assert await gateway.count_admitted(70) == 60


async def test_every_rate_of_a_limit_is_enforced(make_gateway, clock):
    gateway = make_gateway({"service": {"requests": "2/second; 5/minute"}})
    admitted = []
    for _ in range(4):
        admitted.append(await gateway.count_admitted(4))
        clock.advance(2)
    assert admitted == [2, 2, 1, 0]


async def test_hourly_window_expires_after_an_hour(make_gateway, clock, tmp_path):
    gateway = make_gateway({"service": {"requests": "3/hour"}}, top_level={"storage": {"dir": str(tmp_path)}})
    await gateway.count_admitted(3)
    clock.advance(3599)
    assert await gateway.count_admitted(1) == 0
    clock.advance(2)
    assert await gateway.count_admitted(5) == 3


async def test_backward_clock_step_frees_no_capacity(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 3}})
    await gateway.count_admitted(2)
    clock.advance(-100)
    assert await gateway.count_admitted(5) == 1


async def test_window_in_debt_denies_until_the_debt_is_repaid(make_gateway, clock):
    gateway = make_gateway({"default_user": {"tpm": 1000}})
    await gateway.consume_tokens(3500)
    used_tokens = []
    for _ in range(3):
        used_tokens.append(await gateway.get_used_tokens())
        assert await gateway.count_admitted(1, max_tokens=1) == 0
        clock.advance(61)
    assert used_tokens == [3500, 2500, 1500]
    assert await gateway.get_used_tokens() == 500
    assert await gateway.count_admitted(1, max_tokens=1) == 1


async def test_debt_is_repaid_while_the_principal_is_idle(make_gateway, clock):
    gateway = make_gateway({"default_user": {"tpm": 1000}})
    await gateway.consume_tokens(5500)
    clock.advance(245)
    await gateway.chat("bob")
    assert await gateway.get_used_tokens() == 1500


async def test_debt_is_capped_at_ten_periods(make_gateway):
    gateway = make_gateway({"default_user": {"tpm": 1000}})
    await gateway.consume_tokens(1_000_000)
    assert 600 <= (await gateway.chat(max_tokens=1)).retry_after <= 671


async def count_served_tokens(gateway, arrivals, **fields):
    """Replay `arrivals`, each `(offset, duration, output_tokens)`, and return the total tokens admitted."""
    clock, start, admitted, in_flight = gateway.clock, gateway.clock.now, 0, []
    gateway.model.default = lambda _: response
    for index, (offset, duration, output_tokens) in enumerate([*arrivals, (10**6, 0, 0)]):
        while in_flight and in_flight[0][0] <= start + offset:
            clock.now, _, finished, request = heapq.heappop(in_flight)
            finished.set()
            await request
        if not output_tokens:
            break
        clock.now, finished = start + offset, asyncio.Event()
        response = make_completion(2, output_tokens).with_prefix(finished)
        request = await gateway.start_request(gateway.chat(**fields))
        if request.status != 429:
            admitted += 2 + output_tokens
            heapq.heappush(in_flight, (clock.now + duration, index, finished, request))
    return admitted


@pytest.mark.parametrize("hold", ["learned", "max_tokens", "none"])
async def test_bursts_of_slow_long_responses_average_the_limit_over_an_hour(make_gateway, hold):
    gateway = make_gateway({"default_user": {"tpm": 20_000}}, hold=hold)
    rng = random.Random(1)
    bursts = [
        (offset, rng.uniform(30, 120), rng.randint(1000, 4000))
        for offset in range(0, 3600, 30)
        for _ in range(8)
    ]
    admitted = await count_served_tokens(gateway, bursts, max_tokens=4000)
    assert 0.5 <= admitted / (60 * 20_000) <= 1.05


@pytest.mark.parametrize("seed", range(2))
async def test_principal_with_one_oversized_response_in_ten_gets_most_of_the_limit(make_gateway, seed):
    gateway = make_gateway({"default_user": {"tpm": 10_000}})
    rng = random.Random(seed)
    arrivals = [(offset, 5, 15_000 if rng.random() < 0.1 else 300) for offset in range(0, 3600, 2)]
    assert await count_served_tokens(gateway, arrivals) / (60 * 10_000) >= 0.8


async def test_memory_is_released_after_many_one_time_principals(clock):
    async def identify(connection):
        return Principal(connection.headers["authorization"])

    def count_allocated_blocks():
        gc.collect()
        return sys.getallocatedblocks()

    config = {"services": {"chat": {"limits": {"default_user": {"qpm": 5, "tpm": 5000}}}}}
    gateway = GatewayHarness(
        config, model=MockModel(make_completion(), record_requests=False), clock=clock, identify=identify
    )
    await gateway.chat()
    initial_blocks = count_allocated_blocks()
    for index in range(5000):
        assert (await gateway.chat(f"principal-{index}")).status == 200
    peak_blocks = count_allocated_blocks()
    for _ in range(60):
        clock.advance(20)
        await gateway.chat()
    assert count_allocated_blocks() - initial_blocks <= max((peak_blocks - initial_blocks) / 10, 2000)
