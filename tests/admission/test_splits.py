"""Splits: route steps that distribute requests among endpoints by weight."""

from collections import Counter

import pytest

from gateway_middleware import ConfigError
from tests.admission.helpers import collect_endpoints, make_request
from tests.support.formats import make_error_response, make_json_response

ROUTE = [{"east": 80, "west": 20}, "app"]


async def test_split_matches_weights_over_every_five_requests(start_gateway):
    gateway = await start_gateway(route=ROUTE, endpoints={"east": {"qpm": 99}, "west": {}})
    for _ in range(3):
        assert Counter(await collect_endpoints(gateway, 5)) == {"east": 4, "west": 1}
    assert [(await make_request(gateway)).overflow for _ in range(5)] == [None] * 5


async def test_full_member_overflows_to_other_members_before_next_step(start_gateway):
    gateway = await start_gateway(route=ROUTE, endpoints={"east": {"qpm": 2}, "west": {"qpm": 5}})
    served_by = await collect_endpoints(gateway, 8)
    assert (Counter(served_by[:7]), served_by[7]) == ({"east": 2, "west": 5}, "app")


async def test_failing_member_fails_over_within_split_and_is_not_charged(start_gateway, model):
    gateway = await start_gateway(route=ROUTE, endpoints={"east": {"qpm": 1}, "west": {"qpm": 2}})
    model.enqueue_responses(make_error_response(500))
    response = await make_request(gateway)
    assert (response.endpoint, response.overflow) == ("west", "upstream_error")
    model.enqueue_responses(make_error_response(500), make_error_response(429))
    assert await collect_endpoints(gateway, 1) == ["app"]
    assert sorted(await collect_endpoints(gateway, 3)) == ["app", "east", "west"]


async def test_unreachable_member_fails_no_request(make_gateway, unreachable_url):
    gateway = make_gateway(
        route=[{"east": 1, "west": 1}], endpoints={"east": {"url": unreachable_url}, "west": {}}
    )
    assert await collect_endpoints(gateway, 6) == ["west"] * 6
    await gateway.app.gateway.close()


@pytest.mark.parametrize(
    ("weights", "expected_ratio"), [((60, 30, 10), 0.75), ((1, 1, 1), 0.5), ((80, 15, 5), 0.75)]
)
async def test_traffic_of_full_member_is_redistributed_by_weight(make_gateway, weights, expected_ratio):
    split = dict(zip("abc", weights, strict=True))
    gateway = make_gateway(route=[split], endpoints={"a": {"qpm": 0}, "b": {}, "c": {}})
    assert (await collect_endpoints(gateway, 1000)).count("b") / 1000 == pytest.approx(
        expected_ratio, abs=0.04
    )


async def test_zero_weight_member_is_standby(start_gateway):
    endpoints = {"standby": {}, "east": {"qpm": 1}, "west": {"qpm": 2}}
    gateway = await start_gateway(route=[{"standby": 0, "east": 1, "west": 1}], endpoints=endpoints)
    assert await collect_endpoints(gateway, 4) == ["east", "west", "west", "standby"]


async def test_fallback_split_distributes_overflow_by_weight(start_gateway):
    endpoints = {"app": {"qpm": 1}, "east": {}, "west": {}}
    gateway = await start_gateway(route=["app", {"east": 3, "west": 1}], endpoints=endpoints)
    assert Counter(await collect_endpoints(gateway, 9)) == {"app": 1, "east": 6, "west": 2}


async def test_continuation_is_routed_to_member_that_created_response(start_gateway, model):
    gateway = await start_gateway(route=[{"east": 1, "west": 1}], endpoints={"east": {}, "west": {}})
    origin_endpoints = {}
    for response_id in ("resp_1", "resp_2"):
        model.enqueue_responses(
            make_json_response({"id": response_id, "usage": {"input_tokens": 1, "output_tokens": 1}})
        )
        origin_endpoints[response_id] = (await gateway.request("/v1/responses", {"input": "Hi"})).endpoint
    assert sorted(origin_endpoints.values()) == ["east", "west"]
    for response_id in ("resp_2", "resp_2", "resp_1", "resp_1"):
        continuation = await gateway.request(
            "/v1/responses", {"input": "Hi", "previous_response_id": response_id}
        )
        assert continuation.endpoint == origin_endpoints[response_id]


@pytest.mark.parametrize(
    "route",
    [
        [{}],
        [{"east": 0}],
        [{"east": -1, "app": 2}],
        [{"east": 1, "wets": 1}],
        [{"east": 1, "app": 1}, "east"],
    ],
)
def test_invalid_split_is_config_error(make_gateway, route):
    with pytest.raises(ConfigError, match=r"services\.chat\.route"):
        make_gateway(route=route, endpoints={"east": {}})
