"""Critical principals, and the headroom that only they can consume."""

import random
from collections import Counter

import pytest

from gateway_middleware import ConfigError, GatewayMiddleware
from tests.admission.helpers import collect_endpoints, make_overflow_options, make_request
from tests.support.formats import make_completion, make_error_response, make_prompt

ALICE_IS_CRITICAL = {"critical": ["group:prod"], "groups": {"alice": ["prod"]}}


async def test_non_critical_requests_overflow_at_90_percent_and_critical_at_100(start_gateway):
    gateway = await start_gateway(**make_overflow_options(qpm=20), **ALICE_IS_CRITICAL)
    assert await collect_endpoints(gateway, 19, "bob") == ["ptu"] * 18 + ["shared"]
    assert await collect_endpoints(gateway, 3, "alice") == ["ptu", "ptu", "shared"]


async def test_critical_usage_counts_toward_non_critical_threshold(start_gateway):
    gateway = await start_gateway(**make_overflow_options(qpm=10), **ALICE_IS_CRITICAL, headroom=0.5)
    await collect_endpoints(gateway, 4, "alice")
    assert await collect_endpoints(gateway, 2, "bob") == ["ptu", "shared"]


async def test_headroom_is_measured_in_weighted_tokens(start_gateway, model):
    gateway = await start_gateway(
        **make_overflow_options(tpm=1050, output_weight=4), **ALICE_IS_CRITICAL, headroom=0.3
    )
    model.default = make_completion(20, 20)
    options = {"prompt": make_prompt(20), "max_tokens": 20}
    assert await collect_endpoints(gateway, 8, "bob", **options) == ["ptu"] * 7 + ["shared"]
    assert await collect_endpoints(gateway, 4, "alice", **options) == ["ptu"] * 3 + ["shared"]


async def test_usage_within_headroom_is_not_debt(start_gateway, clock):
    gateway = await start_gateway(**make_overflow_options(tpm=1000), **ALICE_IS_CRITICAL, headroom=0.5)
    await gateway.consume_tokens(900, "bob")
    assert await collect_endpoints(gateway, 1, "bob", max_tokens=1) == ["shared"]
    assert await collect_endpoints(gateway, 1, "alice", max_tokens=1) == ["ptu"]
    clock.advance(60)
    assert await collect_endpoints(gateway, 1, "bob", prompt=make_prompt(10), max_tokens=1) == ["ptu"]


async def test_headroom_is_ignored_without_critical_principals(start_gateway):
    gateway = await start_gateway(**make_overflow_options(qpm=10), headroom=0.5)
    assert await collect_endpoints(gateway, 11, "bob") == ["ptu"] * 10 + ["shared"]


async def test_endpoint_with_qpm_of_one_serves_non_critical_principal(start_gateway):
    gateway = await start_gateway(**make_overflow_options(qpm=1), **ALICE_IS_CRITICAL)
    assert await collect_endpoints(gateway, 2, "bob") == ["ptu", "shared"]


async def test_headroom_denial_has_accurate_retry_after(start_gateway, clock):
    gateway = await start_gateway(endpoints={"app": {"qpm": 4}}, **ALICE_IS_CRITICAL, headroom=0.5)
    for principal in ("bob", "bob", "alice", "alice"):
        assert (await make_request(gateway, principal)).status == 200
        clock.advance(10)
    denied = await make_request(gateway, "bob")
    assert (denied.error["code"], denied.error["limit"], denied.retry_after) == ("capacity_exceeded", 2, 40)
    clock.advance(39.9)
    assert (await make_request(gateway, "bob")).status == 429
    clock.advance(0.1)
    assert (await make_request(gateway, "bob")).status == 200


async def test_headroom_applies_to_fallback_during_failover(start_gateway, model):
    gateway = await start_gateway(
        route=["app", "fallback"], endpoints={"fallback": {"qpm": 2}}, **ALICE_IS_CRITICAL, headroom=0.5
    )
    statuses = []
    for principal in ("bob", "bob", "alice"):
        model.enqueue_responses(make_error_response(500))
        statuses.append((await make_request(gateway, principal)).status)
    assert statuses == [200, 500, 200]


async def test_critical_principal_is_subject_to_its_own_limit(start_gateway):
    gateway = await start_gateway(
        {"default_user": {"qpm": 1}}, **make_overflow_options(qpm=10), **ALICE_IS_CRITICAL
    )
    assert await collect_endpoints(gateway, 2, "alice") == ["ptu", "rate_limit_exceeded"]


def test_critical_requires_verified_identity(model):
    with pytest.raises(ConfigError, match=r"services\.chat\.critical"):
        GatewayMiddleware(model, {"identity": "address", "services": {"chat": {"critical": ["a"]}}})


@pytest.mark.parametrize("storage", ["memory", "dir", "redis"], indirect=True)
async def test_critical_requests_stay_on_reserved_capacity_under_threefold_overload(
    start_gateway, model, clock
):
    """Arrival times and request sizes are random. The first five minutes are excluded as warm-up."""
    tpm, mean_tokens, minutes, rng = 120_000, 400, 10, random.Random(0)
    gateway = await start_gateway(**make_overflow_options(tpm=tpm), **ALICE_IS_CRITICAL)
    start_time, request_counts, reserved_tokens = clock.now, Counter(), 0
    while clock.now < start_time + 60 * minutes:
        clock.advance(rng.expovariate((3 + 1 / 3) * tpm / mean_tokens / 60))
        principal = "alice" if rng.random() < 0.1 else "bob"
        input_tokens, output_tokens = rng.randint(50, 550), rng.randint(10, 190)
        model.default = make_completion(input_tokens, output_tokens)
        response = await make_request(gateway, principal, make_prompt(input_tokens), max_tokens=4096)
        model.requests.clear()
        if clock.now > start_time + 300:
            request_counts[principal, response.endpoint] += 1
            reserved_tokens += (input_tokens + output_tokens) * (response.endpoint == "ptu")
    critical_reserved_ratio = request_counts["alice", "ptu"] / (
        request_counts["alice", "ptu"] + request_counts["alice", "shared"]
    )
    utilization = reserved_tokens / (tpm * (minutes - 5))
    print(f"critical requests on ptu: {critical_reserved_ratio:.1%}; utilization: {utilization:.1%}")
    assert critical_reserved_ratio >= 0.99
    assert 0.85 <= utilization <= 1


async def test_denial_mentions_headroom_only_to_non_critical_principal(start_gateway):
    gateway = await start_gateway(
        **{**make_overflow_options(qpm=2), "route": ["ptu"]}, **ALICE_IS_CRITICAL, headroom=0.5
    )
    for principal, mentions_headroom in (("bob", True), ("alice", False)):
        await make_request(gateway, principal)
        message = (await make_request(gateway, principal)).error["message"]
        assert ("headroom for critical principals" in message) == mentions_headroom
