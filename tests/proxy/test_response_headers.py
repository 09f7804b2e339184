"""The gateway's response headers, on forwarded responses and on its own errors."""

import pytest

from tests.support.formats import make_chat_stream, make_completion, make_error_response

LIMITS = {"default_user": {"qpm": 7, "tpm": 9000}}


def assert_rate_limit_headers(response):
    for dimension, limit in (("requests", 7), ("tokens", 9000)):
        assert response.headers[f"x-ratelimit-limit-{dimension}"] == str(limit)
        assert 0 < response.get_remaining(dimension) < limit
        assert response.headers[f"x-ratelimit-reset-{dimension}"] == "1m0s"


@pytest.mark.parametrize(
    ("scripted", "status"),
    [
        (make_completion(), 200),
        (make_chat_stream(), 200),
        (make_error_response(400), 400),
        (make_error_response(500), 500),
        (make_error_response(401), 502),
    ],
    ids=["json", "stream", "client error", "server error", "gateway 502"],
)
@pytest.mark.parametrize("overflow", [None, "capacity", "expired", "upstream_429", "upstream_error"])
async def test_upstream_response_has_endpoint_overflow_and_rate_limit_headers(
    make_gateway, model, upstream, clock, scripted, status, overflow
):
    app_endpoint = {"capacity": {"qpm": 0}, "expired": {"expires_at": clock.get_datetime_after(-1)}}.get(
        overflow, {}
    )
    route = ["app", "paid"] if overflow else ["paid"]
    gateway = make_gateway(
        LIMITS, route=route, endpoints={"app": app_endpoint, "paid": {"url": upstream.url}}
    )
    model.enqueue_responses(make_error_response(429 if overflow == "upstream_429" else 503))
    upstream.enqueue_responses(scripted)
    response = await gateway.chat(stream="event-stream" in scripted.headers["content-type"])
    assert (response.status, response.endpoint, response.overflow) == (status, "paid", overflow)
    assert_rate_limit_headers(response)


async def test_unreachable_upstream_502_has_endpoint_and_rate_limit_headers(make_gateway, unreachable_url):
    response = await make_gateway(LIMITS, route=["paid"], endpoints={"paid": {"url": unreachable_url}}).chat()
    assert (response.status, response.endpoint) == (502, "paid")
    assert_rate_limit_headers(response)
