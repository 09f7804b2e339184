"""Denial responses, their retry times, and the `x-ratelimit-*` headers."""

import asyncio

import pytest

from tests.support.formats import make_chat_stream, make_completion, make_error_response


async def test_denial_has_error_envelope_and_retry_after(make_gateway, clock):
    gateway = make_gateway({"users": {"alice": {"tpm": 20_000}}})
    await gateway.consume_tokens(19_400)
    clock.advance(47.7)
    response = await gateway.chat()
    expected = {
        "type": "rate_limit_error",
        "code": "rate_limit_exceeded",
        "param": None,
        "message": "User 'alice' has used 19,400 of 20,000 tokens per minute on 'chat'. Retry in 13 s.",
        "level": "user",
        "dimension": "tokens",
        "limit": 20_000,
        "used": 19_400,
        "retry_after": pytest.approx(12.3, abs=0.002),
        "details": {"error_code": "rate_limit_exceeded"},
    }
    assert (response.status, response.error) == (429, expected)
    assert (response.headers["retry-after"], response.retry_after) == ("13", expected["retry_after"])
    assert response.headers["content-type"] == "application/json"
    assert int(response.headers["content-length"]) == len(response.body)
    assert (response.headers["x-ratelimit-limit-tokens"], response.get_remaining("tokens")) == ("20000", 600)
    assert not {"x-gateway-endpoint", "x-should-retry"} & set(response.headers)


@pytest.mark.parametrize(
    ("limits", "level"),
    [
        ({"service": {"qpm": 1}}, "service"),
        ({"default_user": {"qpm": 1}}, "default_user"),
        ({"users": {"alice": {"qpm": 1}}}, "user"),
        ({"service_principals": {"etl": {"qpm": 1}}}, "service_principal"),
        ({"groups": {"lab": {"qpm": 1}}}, "group"),
        ({"per_member": {"lab": {"qpm": 1}}}, "per_member"),
    ],
)
async def test_denial_reports_limit_level(make_gateway, limits, level):
    gateway = make_gateway(limits, groups={"alice": ["lab"]})
    principal = "etl" if level == "service_principal" else "alice"
    await gateway.chat(principal)
    error = (await gateway.chat(principal)).error
    assert (error["level"], error["dimension"], error["limit"], error["used"]) == (level, "requests", 1, 1)


async def test_retry_is_admitted_at_retry_after_and_denied_before_it(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 2}})
    for elapsed_seconds in (7.123, 11.4567):
        await gateway.chat()
        clock.advance(elapsed_seconds)
    denied_at, retry_after = clock.now, (await gateway.chat()).retry_after
    clock.now = denied_at + retry_after - 0.002
    assert await gateway.count_admitted(1) == 0
    clock.now = denied_at + retry_after
    assert await gateway.count_admitted(2) == 1


async def test_retry_after_is_latest_among_required_limits(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 2}, "default_user": {"qpm": 1}})
    await gateway.chat("bob")
    clock.advance(20)
    await gateway.chat("alice")
    assert [(await gateway.chat(principal)).retry_after for principal in ("alice", "carol")] == [60, 40]


async def test_retry_after_is_earliest_among_groups(make_gateway, clock):
    gateway = make_gateway(
        {"groups": {"a": {"qpm": 1}, "b": {"qpm": 1}}},
        groups={"alice": ["a", "b"], "bob": ["b"], "carol": ["a"]},
    )
    await gateway.chat("bob")
    clock.advance(20)
    await gateway.chat("carol")
    assert (await gateway.chat("alice")).retry_after == 40


async def test_larger_request_waits_for_more_slots_to_expire(make_gateway, clock):
    gateway = make_gateway({"service": {"tpm": 3000}}, hold="max_tokens")
    for _ in range(3):
        await gateway.consume_tokens(1000)
        clock.advance(10)
    assert [(await gateway.chat(max_tokens=max_tokens)).retry_after for max_tokens in (500, 1500, 2500)] == [
        30,
        40,
        50,
    ]


async def test_retry_after_assumes_in_flight_requests_settle_at_their_holds(make_gateway, model, clock):
    gateway = make_gateway({"service": {"tpm": 3000}}, hold="max_tokens")
    model.enqueue_responses(make_completion().with_prefix(asyncio.Event()))
    await gateway.start_request(gateway.chat(max_tokens=2500))
    clock.advance(15)
    assert (await gateway.chat(max_tokens=1000)).retry_after == 45


@pytest.mark.parametrize(
    ("used_tokens", "retry_after", "should_retry"), [(2500, 120, None), (3500, 180, "false")]
)
async def test_should_retry_is_false_only_when_retry_after_exceeds_two_minutes(
    make_gateway, used_tokens, retry_after, should_retry
):
    gateway = make_gateway({"service": {"tpm": 1000}})
    await gateway.consume_tokens(used_tokens)
    response = await gateway.chat(max_tokens=1)
    assert (response.retry_after, response.headers["retry-after"]) == (retry_after, str(retry_after))
    assert response.headers.get("x-should-retry") == should_retry


@pytest.mark.parametrize(
    "app_response",
    [make_completion(), make_chat_stream(), make_error_response(500)],
    ids=["json", "stream", "500"],
)
async def test_every_response_reports_tightest_limit_per_dimension(make_gateway, model, app_response):
    limits = {"service": {"qpm": 100, "tpm": 5000}, "default_user": {"qpm": 10, "tpm": 9000}}
    gateway = make_gateway(limits, hold="none")
    await gateway.consume_tokens(1000)
    model.enqueue_responses(app_response)
    response = await gateway.chat()
    assert (response.endpoint, response.overflow) == ("app", None)
    assert (response.headers["x-ratelimit-limit-requests"], response.get_remaining("requests")) == ("10", 8)
    assert (response.headers["x-ratelimit-limit-tokens"], response.get_remaining("tokens")) == ("5000", 4000)
    assert (
        response.headers["x-ratelimit-reset-requests"]
        == response.headers["x-ratelimit-reset-tokens"]
        == "1m0s"
    )


async def test_tightest_limit_has_least_remaining_capacity(make_gateway):
    gateway = make_gateway({"service": {"qpm": 12}, "default_user": {"qpm": 10}})
    await gateway.count_admitted(8, "bob")
    response = await gateway.chat("alice")
    assert (response.headers["x-ratelimit-limit-requests"], response.get_remaining("requests")) == ("12", 3)


async def test_unlimited_dimension_has_no_headers(make_gateway):
    response = await make_gateway({"service": {"qpm": 5}}).chat()
    assert not [name for name in response.headers if name.endswith("-tokens")]


async def test_debt_is_reported_as_zero_remaining(make_gateway, clock):
    gateway = make_gateway({"service": {"qpm": 1}, "default_user": {"tpm": 1000}})
    await gateway.consume_tokens(1500)
    clock.advance(48)
    response = await gateway.chat()
    assert (response.get_remaining("requests"), response.get_remaining("tokens")) == (0, 0)
    assert response.headers["x-ratelimit-reset-requests"] == "12s"


async def test_gateway_headers_replace_app_headers_of_same_name(make_gateway, model):
    app_headers = {"x-ratelimit-limit-requests": "999", "x-gateway-endpoint": "inner", "x-other": "kept"}
    model.enqueue_responses(make_completion().with_headers(app_headers))
    headers = (await make_gateway({"service": {"qpm": 5}}).chat()).headers
    assert [headers.getlist(name) for name in app_headers] == [["5"], ["app"], ["kept"]]
