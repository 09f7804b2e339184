"""Properties of the limiter. Each seed generates a config and traffic."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
from limits import RateLimitItemPerSecond
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter

from tests.support.formats import make_completion, make_prompt
from tests.support.gateway import PRINCIPALS, GatewayHarness, make_chat_config


@pytest.mark.parametrize("seed", range(12))
async def test_request_limits_agree_with_an_exact_moving_window(make_gateway, clock, monkeypatch, seed):
    """No request that the oracle denies is admitted, and a denial lasts at most one slot longer."""
    monkeypatch.setattr("limits.storage.memory.time", SimpleNamespace(time=clock))
    rng = random.Random(seed)
    oracle = MovingWindowRateLimiter(MemoryStorage())
    request_limits = {"service": rng.randint(10, 40), "user": rng.randint(2, 15), "lab": rng.randint(5, 20)}
    gateway = make_gateway(
        {
            "service": {"qpm": request_limits["service"]},
            "default_user": {"qpm": request_limits["user"]},
            "groups": {"lab": {"qpm": request_limits["lab"]}},
        },
        groups={"alice": ["lab"], "bob": ["lab"]},
    )
    statuses = set()
    for _ in range(500):
        clock.advance(rng.choice([0, 0, 0, rng.random(), rng.expovariate(0.3)]))
        principal = rng.choice(PRINCIPALS)
        principal_counter = (
            (request_limits["lab"], "lab")
            if principal in ("alice", "bob")
            else (request_limits["user"], principal)
        )
        counters = [(request_limits["service"], "service"), principal_counter]
        status = (await gateway.chat(principal)).status
        statuses.add(status)
        if status == 200:
            for amount, key in counters:
                assert oracle.hit(RateLimitItemPerSecond(amount, 60), key)
                # This limit is never reached. It logs requests for one slot longer than the period.
                assert oracle.hit(RateLimitItemPerSecond(1000, 61), key)
        else:
            assert any(
                1000 - oracle.get_window_stats(RateLimitItemPerSecond(1000, 61), key).remaining >= amount
                for amount, key in counters
            )
    assert statuses == {200, 429}


def make_random_config(rng):
    def make_limit(scale=1):
        per_minute = {"qpm": rng.randint(2, 12) * scale, "tpm": rng.randint(2000, 9000) * scale}
        two_rates = {
            "requests": f"2/second; {per_minute['qpm']}/minute",
            "tokens": f"{per_minute['tpm']}/30 seconds",
        }
        return rng.choice(
            [per_minute, per_minute, {"qpm": per_minute["qpm"]}, {"tpm": per_minute["tpm"]}, two_rates]
        )

    def make_endpoint():
        capacity = {"qpm": rng.randint(3, 15), "tpm": rng.randint(4000, 15_000)}
        return {**capacity, "output_weight": rng.choice([1, 2.5]), "cached_weight": rng.choice([0, 1])}

    limits = {
        "service": make_limit(3),
        "default_user": make_limit(),
        "users": {"erin": make_limit()},
        "groups": {name: make_limit() for name in "abc"},
        "per_member": {"c": make_limit()},
    }
    return make_chat_config(
        limits,
        groups={name: rng.sample("abc", rng.randint(1, 3)) for name in PRINCIPALS[:3]},
        endpoints={"app": make_endpoint(), "spare": {"model": "small", **make_endpoint()}},
        route=rng.choice([["app"], ["app", "spare"]]),
        hold=rng.choice(["learned", "learned", "max_tokens", "none"]),
    )


def generate_traffic(rng, step_count):
    """Yield a delay, a function that sends a request to a gateway, and the model's response, per step."""
    for _ in range(step_count):
        principal, prompt = rng.choice(PRINCIPALS), rng.randint(1, 600)
        max_tokens = rng.choice([None, 50, 1000, 30_000])
        output_tokens = rng.randint(5000, 25_000) if rng.random() < 0.06 else rng.randint(1, 900)
        yield (
            rng.choice([0, 0, rng.random(), rng.expovariate(0.15)]),
            partial(
                GatewayHarness.chat, principal=principal, prompt=make_prompt(prompt), max_tokens=max_tokens
            ),
            make_completion(prompt, output_tokens, rng.randint(0, prompt)),
        )


@pytest.mark.parametrize("seed", range(25))
async def test_denial_has_no_side_effects(clock, seed):
    """A gateway responds to admitted requests identically with and without denied requests between them."""
    rng = random.Random(seed)
    config = make_random_config(rng)
    with_denials, without_denials = GatewayHarness(config, clock=clock), GatewayHarness(config, clock=clock)
    denial_count = 0
    for delay, send_request, model_response in generate_traffic(rng, 200):
        clock.advance(delay)
        with_denials.model.default = without_denials.model.default = model_response
        response = await send_request(with_denials)
        if response.status == 429:
            denial_count += 1
            for _ in range(3):
                assert (await send_request(with_denials)).body == response.body
            if config["services"]["chat"]["hold"] != "none":
                # Even a denied request postpones the eviction of its principal's token statistics.
                assert (await send_request(without_denials)).body == response.body
        else:
            other_response = await send_request(without_denials)
            assert (other_response.status, dict(other_response.headers)) == (200, dict(response.headers))
    assert 0 < denial_count < 200


@pytest.mark.parametrize("seed", range(25))
async def test_retry_after_is_sufficient_and_minimal(clock, seed):
    rng = random.Random(seed)
    gateway = GatewayHarness(make_random_config(rng), clock=clock)
    retry_count = 0
    for delay, send_request, model_response in generate_traffic(rng, 200):
        clock.advance(delay)
        gateway.model.default = model_response
        denial = await send_request(gateway)
        if denial.status == 200 or rng.random() < 0.5:
            continue
        retry_count += 1
        ready_at = clock.now + denial.retry_after
        if denial.retry_after > 0.002 and rng.random() < 0.5:
            clock.now = ready_at - 0.002
            assert (await send_request(gateway)).status == 429, denial
        clock.now = ready_at
        assert (await send_request(gateway)).status == 200, denial
    assert retry_count
