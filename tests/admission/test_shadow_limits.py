"""Shadow limits, which are counted and reported but never deny a request."""

import random

import pytest

from tests.admission.helpers import make_request
from tests.support.formats import make_chat_stream, make_completion, make_error_response, make_prompt


def make_shadow_limit(**rates):
    return {**rates, "shadow": True}


async def collect_shadow_headers(gateway, request_count, principal="alice", **options):
    """Send `request_count` requests, assert that all succeed, and return their `x-gateway-shadow` values."""
    responses = [await make_request(gateway, principal, **options) for _ in range(request_count)]
    assert {response.status for response in responses} == {200}
    return [response.headers.get("x-gateway-shadow") for response in responses]


@pytest.mark.parametrize(
    ("limits", "level"),
    [
        ({"service": make_shadow_limit(qpm=2)}, "service"),
        ({"default_user": make_shadow_limit(qpm=2)}, "default_user"),
        ({"users": {"alice": make_shadow_limit(qpm=2)}}, "user"),
        ({"groups": {"red": make_shadow_limit(qpm=2)}}, "group"),
        ({"groups": {"red": make_shadow_limit(qpm=1), "blue": make_shadow_limit(qpm=2)}}, "group"),
        ({"per_member": {"red": make_shadow_limit(qpm=2)}}, "per_member"),
    ],
)
async def test_request_over_shadow_limit_is_served_with_shadow_header(start_gateway, limits, level):
    gateway = await start_gateway(limits, groups={"alice": ["red", "blue"]})
    assert await collect_shadow_headers(gateway, 4) == [None, None, level, level]


@pytest.mark.parametrize(
    "rates", [{"qpm": 12}, {"tpm": 900}, {"qpm": 14, "tpm": 1500}, {"requests": "1/second; 15/minute"}]
)
async def test_shadow_limit_reports_exactly_what_enforced_limit_denies(
    start_gateway, make_gateway, model, clock, rates
):
    shadow_gateway = await start_gateway({"service": make_shadow_limit(**rates)})
    enforcing_gateway = make_gateway({"service": rates})
    model.default, rng, decisions = make_completion(20, 60), random.Random(0), []
    for _ in range(120):
        clock.advance(rng.expovariate(0.8))
        options = {"prompt": make_prompt(20), "max_tokens": 60}
        [shadow_header] = await collect_shadow_headers(shadow_gateway, 1, **options)
        decisions.append(
            (shadow_header is not None, (await make_request(enforcing_gateway, **options)).status == 429)
        )
    assert set(decisions) == {(True, True), (False, False)}


async def test_shadow_limit_does_not_replace_enforced_limit(start_gateway):
    gateway = await start_gateway(
        {
            "default_user": {"qpm": 3},
            "users": {"alice": make_shadow_limit(qpm=99), "bob": make_shadow_limit(qpm=1)},
        }
    )
    assert await gateway.count_admitted(5, "alice") == 3
    assert await collect_shadow_headers(gateway, 3, "bob") == [None, "user", "user"]
    assert await gateway.count_admitted(1, "bob") == 0


@pytest.mark.parametrize("seed", range(4))
async def test_random_shadow_limits_do_not_change_responses(start_gateway, make_gateway, model, clock, seed):
    rng, principals, groups = random.Random(seed), ["alice", "bob", "carol"], ["red", "blue", "green"]
    enforced_limits, mixed_limits = {}, {}
    for level, names in {"users": principals[:2], "groups": groups, "per_member": groups[:2]}.items():
        for name in names:
            rates = rng.choice([{"qpm": rng.randint(2, 8)}, {"tpm": rng.randint(200, 600)}])
            if rng.random() < 0.4:
                enforced_limits.setdefault(level, {})[name] = mixed_limits.setdefault(level, {})[name] = rates
            else:
                mixed_limits.setdefault(level, {})[name] = make_shadow_limit(**rates)
    default = {"default_user": {"qpm": 4}}
    memberships = {principal: rng.sample(groups, 2) for principal in principals}
    shadow_gateway = await start_gateway(
        {**default, **mixed_limits, "service": make_shadow_limit(qpm=3)}, groups=memberships
    )
    enforcing_gateway = make_gateway({**default, **enforced_limits}, groups=memberships)
    model.default, statuses = make_completion(20, 60), set()
    for _ in range(60):
        clock.advance(rng.randint(0, 3))
        principal = rng.choice(principals)
        actual, expected = [
            await make_request(gateway, principal, make_prompt(20), max_tokens=60)
            for gateway in (shadow_gateway, enforcing_gateway)
        ]
        headers = {name: value for name, value in actual.headers.items() if name != "x-gateway-shadow"}
        assert (actual.status, headers) == (expected.status, dict(expected.headers))
        statuses.add(actual.status)
        # The read flushes pending settlements before the clock advances.
        await shadow_gateway.app.gateway.store.read(clock.now, [])
    assert statuses == {200, 429}


async def test_shadow_group_adds_no_capacity_and_is_not_reported_when_another_group_admits(start_gateway):
    groups = {"red": {"qpm": 3}, "wide": make_shadow_limit(qpm=99), "narrow": make_shadow_limit(qpm=1)}
    gateway = await start_gateway(
        {"groups": groups}, groups={"alice": ["red", "narrow"], "bob": ["red", "wide"]}
    )
    assert await collect_shadow_headers(gateway, 2, "alice") == [None, None]
    assert await gateway.count_admitted(3, "bob") == 1


async def test_shadow_limit_is_absent_from_rate_limit_headers(start_gateway):
    gateway = await start_gateway({"service": {"qpm": 3}, "default_user": make_shadow_limit(qpm=2, tpm=5000)})
    responses = [await make_request(gateway) for _ in range(4)]
    assert [(response.status, response.get_remaining("requests")) for response in responses] == [
        (200, 2),
        (200, 1),
        (200, 0),
        (429, 0),
    ]
    assert {response.headers["x-ratelimit-limit-requests"] for response in responses} == {"3"}
    assert not any("x-ratelimit-limit-tokens" in response.headers for response in responses)
    assert responses[-1].error["level"] == "service"


async def test_shadow_limit_does_not_deny_at_zero_or_for_oversized_prompt(start_gateway):
    gateway = await start_gateway(
        {"service": make_shadow_limit(tpm=100), "users": {"alice": make_shadow_limit(qpm=0)}}
    )
    assert await collect_shadow_headers(gateway, 1, prompt=make_prompt(5000)) == ["service, user"]


async def test_request_denied_by_enforced_limit_is_not_counted(start_gateway, model):
    gateway = await start_gateway({"service": make_shadow_limit(qpm=2), "users": {"alice": {"qpm": 1}}})
    assert await gateway.count_admitted(5, "alice") == 1
    model.enqueue_responses(make_error_response(401))
    await make_request(gateway, "bob")
    assert await collect_shadow_headers(gateway, 2, "bob") == [None, "service"]


async def test_streamed_response_has_shadow_header(start_gateway, model):
    gateway = await start_gateway({"service": make_shadow_limit(qpm=1)})
    model.default = make_chat_stream()
    assert await collect_shadow_headers(gateway, 2, stream=True) == [None, "service"]


@pytest.mark.parametrize("storage", ["redis", "cluster"], indirect=True)
async def test_shadow_usage_is_retained_when_limit_becomes_enforced(start_gateway):
    await collect_shadow_headers(await start_gateway({"default_user": make_shadow_limit(qpm=3)}), 2)
    assert await (await start_gateway({"default_user": {"qpm": 3}})).count_admitted(3) == 1


async def test_shadow_limit_applies_to_mcp_tool(start_gateway):
    gateway = await start_gateway({"tools": {"search": make_shadow_limit(qpm=1)}}, kind="mcp")
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}
    responses = [await gateway.request("/mcp", message) for _ in range(2)]
    assert [(response.status, response.headers.get("x-gateway-shadow")) for response in responses] == [
        (200, None),
        (200, "tool"),
    ]
