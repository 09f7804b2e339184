"""The `x-gateway-capacity` header, which removes endpoints from a route and never adds any."""

import pytest

from tests.admission.helpers import PRICE, collect_endpoints, make_overflow_options, make_request
from tests.support.formats import make_error_response, make_json_response


async def test_reserved_request_is_denied_instead_of_overflowing(start_gateway, clock):
    gateway = await start_gateway({"default_user": {"qpm": 3}}, **make_overflow_options(qpm=1))
    assert await collect_endpoints(gateway, 4, capacity="reserved") == ["ptu"] + ["capacity_exceeded"] * 3
    assert await collect_endpoints(gateway, 1) == ["shared"]
    clock.advance((await make_request(gateway, capacity="reserved")).retry_after)
    assert await collect_endpoints(gateway, 1, capacity=" Reserved") == ["ptu"]


async def test_reserved_request_does_not_fail_over_to_shared_endpoint(start_gateway, model):
    gateway = await start_gateway(**make_overflow_options())
    model.enqueue_responses(make_error_response(503))
    assert ((await make_request(gateway, capacity="reserved")).status, model.request_count) == (503, 1)


async def test_reserved_request_overflows_to_another_reserved_endpoint(start_gateway):
    reserved = {"capacity": "reserved", "qpm": 1}
    gateway = await start_gateway(
        route=["east", "app", "west"], endpoints={"east": reserved, "west": reserved}
    )
    assert await collect_endpoints(gateway, 3, capacity="reserved") == ["east", "west", "capacity_exceeded"]


async def test_reserved_request_reports_expired_reservation(start_gateway, clock):
    gateway = await start_gateway(**make_overflow_options(expires_at=clock.get_datetime_after(-1)))
    assert await collect_endpoints(gateway, 1, capacity="reserved") == ["reservation_expired"]


async def test_shared_request_consumes_no_reserved_capacity_and_is_not_overflow(start_gateway):
    gateway = await start_gateway(**make_overflow_options(qpm=1))
    response = await make_request(gateway, capacity="shared")
    assert (response.endpoint, response.overflow) == ("shared", None)
    assert await collect_endpoints(gateway, 1) == ["ptu"]


async def test_shared_request_cannot_reach_endpoint_outside_route(start_gateway, model):
    gateway = await start_gateway(**{**make_overflow_options(), "route": ["ptu"]})
    denied = await make_request(gateway, capacity="shared")
    assert (denied.status, denied.headers["x-should-retry"], model.request_count) == (429, "false", 0)


async def test_unpriced_primary_app_counts_as_reserved_when_no_endpoint_is_reserved(start_gateway):
    gateway = await start_gateway(route=["app", "shared"], endpoints={"app": {"qpm": 1}, "shared": {}})
    assert await collect_endpoints(gateway, 2, capacity="reserved") == ["app", "capacity_exceeded"]


async def test_priced_app_http_upstream_and_fallback_app_do_not_count_as_reserved(
    make_gateway, upstream, model
):
    for route, endpoints in [
        (["app"], {"app": {"price": PRICE}}),
        (["remote", "app"], {"remote": {"url": upstream.url}}),
    ]:
        gateway = make_gateway(route=route, endpoints=endpoints)
        assert await collect_endpoints(gateway, 1, capacity="reserved") == ["capacity_exceeded"]
    assert model.request_count == upstream.request_count == 0


async def test_header_does_not_override_response_affinity(start_gateway, model):
    gateway = await start_gateway(**make_overflow_options())
    model.default = make_json_response({"id": "resp_1", "usage": {"input_tokens": 1, "output_tokens": 1}})
    await gateway.request("/v1/responses", {"input": "Hi"}, headers={"x-gateway-capacity": "shared"})
    continuation = {"input": "Hi", "previous_response_id": "resp_1"}
    assert (await gateway.request("/v1/responses", continuation)).endpoint == "shared"
    denied = await gateway.request("/v1/responses", continuation, headers={"x-gateway-capacity": "reserved"})
    assert denied.status == 429


@pytest.mark.parametrize("header_value", ["", "priority", "reserved, shared", "\xff"])
async def test_invalid_header_value_returns_400_and_consumes_nothing(make_gateway, header_value):
    gateway = make_gateway({"service": {"qpm": 1}}, **make_overflow_options())
    rejected = await make_request(gateway, capacity=header_value)
    assert (rejected.status, rejected.error["code"]) == (400, "invalid_header")
    assert await collect_endpoints(gateway, 1) == ["ptu"]
