"""Reservation coverage determines an endpoint's capacity."""

import pytest

from tests.support.formats import make_completion, make_prompt
from tests.support.managed_gateway import get_status_and_code, parse_utc


async def measure_admitted_tpm(managed_gateway, minutes=3):
    """Offer 24,000 weighted tokens per minute. Return the reserved rate served, and the other responses."""
    managed_gateway.model.default = make_completion(60, 10)
    responses = []
    for _ in range(minutes * 240):
        responses.append(await managed_gateway.chat(prompt=make_prompt(240), max_tokens=10))
        managed_gateway.clock.advance(0.25)
    other_responses = [
        response for response in responses if (response.status, response.endpoint) != (200, "research-llama")
    ]
    return (len(responses) - len(other_responses)) * (60 + 10 * 4) / minutes, other_responses


@pytest.mark.parametrize("fallback", [["app"], []], ids=["fallback", "alone"])
async def test_admitted_tokens_follow_the_coverage_of_stacked_reservations(open_managed_gateway, fallback):
    managed_gateway = open_managed_gateway(route=["reserved:llama-4", *fallback])
    await managed_gateway.reserve_capacity(50, 3)
    await managed_gateway.create_reservation(100, 1)
    for start, units in [
        ("2027-01-15T09:00:00", 150),
        ("2027-02-15T09:00:00", 50),
        ("2027-04-15T09:00:00", 0),
    ]:
        managed_gateway.clock.now = parse_utc(start)
        assert await managed_gateway.get_coverage() == units
        admitted, other_responses = await measure_admitted_tpm(managed_gateway)
        assert admitted == pytest.approx(units * 100, rel=0.03)
        if fallback:
            overflow_reason = "capacity" if units else "expired"
            assert {
                (response.status, response.endpoint, response.overflow) for response in other_responses
            } == {(200, "app", overflow_reason)}
        else:
            assert set(map(get_status_and_code, other_responses)) == {
                (429, "capacity_exceeded" if units else "reservation_expired")
            }


async def test_denial_with_no_fallback_consumes_no_quota(open_managed_gateway):
    managed_gateway = open_managed_gateway({"default_user": {"qpm": 100, "tpm": 50_000}})
    await managed_gateway.reserve_capacity()
    await managed_gateway.consume_tokens(1300)
    before = await managed_gateway.request_json("GET", "/services/chat/quota", principal="alice")
    assert await managed_gateway.count_admitted(20) == 0
    assert managed_gateway.model.request_count == 1
    assert await managed_gateway.request_json("GET", "/services/chat/quota", principal="alice") == before


async def test_purchase_adds_capacity_immediately_and_existing_usage_still_counts(managed_gateway):
    await managed_gateway.reserve_capacity()
    await managed_gateway.consume_tokens(1300)
    assert (await managed_gateway.chat(max_tokens=1)).status == 429
    await managed_gateway.create_reservation()
    await managed_gateway.consume_tokens(1300)
    assert (await managed_gateway.chat(max_tokens=1)).status == 429


async def test_capacity_ends_exactly_at_expiry_unless_renewed(managed_gateway):
    await managed_gateway.reserve_capacity()
    renewed = await managed_gateway.reserve_capacity(workspace="sales")
    await managed_gateway.request_json("POST", f"/reservations/{renewed['id']}/renew")
    managed_gateway.clock.now = parse_utc("2027-02-15T08:59:59.999")
    assert (await managed_gateway.chat()).status == 200
    managed_gateway.clock.now = parse_utc("2027-02-15T09:00:00")
    response = await managed_gateway.chat()
    assert get_status_and_code(response) == (429, "reservation_expired")
    assert response.headers["x-should-retry"] == "false"
    assert (await managed_gateway.chat("carol")).endpoint == "sales-llama"
    assert await managed_gateway.get_coverage("sales-llama") == 50


async def test_retry_after_is_the_start_of_a_scheduled_reservation(managed_gateway):
    await managed_gateway.reserve_capacity()
    await managed_gateway.create_reservation(starts_at="2027-03-01T00:00:00Z")
    managed_gateway.clock.now = parse_utc("2027-02-28T23:59:30")
    assert (await managed_gateway.chat()).retry_after == 30
    managed_gateway.clock.advance(30)
    assert (await managed_gateway.chat()).status == 200


async def test_each_workspace_uses_its_own_endpoint_or_overflows(open_managed_gateway):
    managed_gateway = open_managed_gateway(route=["reserved:llama-4", "app"])
    await managed_gateway.reserve_capacity()
    await managed_gateway.reserve_capacity(workspace="default")
    await managed_gateway.consume_tokens(1300, "alice")
    responses = {name: await managed_gateway.chat(name) for name in ("bob", "carol", "etl")}
    assert {name: (response.endpoint, response.overflow) for name, response in responses.items()} == {
        "bob": ("app", "capacity"),
        "carol": ("app", "capacity"),
        "etl": ("default-llama", None),
    }


async def test_principal_belongs_to_the_first_workspace_that_lists_it(open_managed_gateway):
    workspaces = {"sales": {"members": ["bob"]}, "research": {"members": ["group:research"]}}
    managed_gateway = open_managed_gateway(top_level={"workspaces": workspaces})
    await managed_gateway.reserve_capacity()
    await managed_gateway.reserve_capacity(workspace="sales")
    assert [(await managed_gateway.chat(name)).endpoint for name in ("alice", "bob")] == [
        "research-llama",
        "sales-llama",
    ]


async def test_model_with_a_url_is_forwarded_with_its_own_api_key(open_managed_gateway, upstream):
    managed_gateway = open_managed_gateway(
        llama={"url": f"{upstream.url}/v1", "api_key": "provider-key", "model": "maverick"}
    )
    await managed_gateway.reserve_capacity()
    assert (await managed_gateway.chat()).endpoint == "research-llama"
    assert (upstream.last_request.headers["authorization"], upstream.last_request.json["model"]) == (
        "Bearer provider-key",
        "maverick",
    )
    assert get_status_and_code(await managed_gateway.chat("carol")) == (429, "capacity_exceeded")


async def test_estimated_units_serve_the_workload_and_one_step_fewer_do_not(managed_gateway):
    workload = {"requests_per_minute": 60, "input_tokens": 200, "output_tokens": 30, "cache_hit_rate": 0.5}
    units = (await managed_gateway.request_json("POST", "/models/llama-4/estimate", workload))["units"]
    await managed_gateway.reserve_capacity(units)
    await managed_gateway.reserve_capacity(units - 50, workspace="sales")
    managed_gateway.model.default = make_completion(200, 30, 100)
    statuses = {"alice": set(), "carol": set()}
    for _ in range(150):
        for name, principal_statuses in statuses.items():
            principal_statuses.add((await managed_gateway.chat(name, make_prompt(800), max_tokens=30)).status)
        managed_gateway.clock.advance(1)
    assert statuses == {"alice": {200}, "carol": {200, 429}}
