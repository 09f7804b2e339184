"""Capacity types, queue timeouts, budgets and shadow limits, through the client and a real gateway."""

import asyncio
import pickle
from decimal import Decimal

import httpx
import pytest

from gateway_client import AsyncGatewayClient, BudgetExceededError, RateLimitError, RetryPolicy
from tests.client.responses import URL
from tests.support.formats import make_chat_stream, make_completion
from tests.support.gateway import GatewayHarness, make_chat_config

ENDPOINTS = {
    "ptu": {"capacity": "reserved", "qpm": 1},
    "shared": {"price": {"output": 125_000}, "budget": "2.50/day"},
}


@pytest.fixture
async def live_client(tmp_path, model):
    """A client of a gateway with reserved capacity for one request. Others cost 1, of a budget of 2.50."""
    top_level = {"admins": ["alice"], "storage": {"dir": str(tmp_path)}}
    model.default = make_completion(2, 8)
    config = make_chat_config(route=["ptu", "shared"], endpoints=ENDPOINTS, max_wait=90, top_level=top_level)
    app = GatewayHarness(config, model=model).app
    retry = RetryPolicy(max_attempts=1)
    async with AsyncGatewayClient(
        URL, "alice-key", transport=httpx.ASGITransport(app), retry=retry
    ) as client:
        yield client
    await app.gateway.close()


async def test_capacity_and_max_wait_are_sent_to_gateway_and_not_to_model(live_client, model):
    assert (await live_client.chat("m", "Hi", capacity="shared")).endpoint == "shared"
    assert (await live_client.chat("m", "Hi", capacity=None, max_wait=None)).endpoint == "ptu"
    with pytest.raises(RateLimitError) as exc_info:
        await live_client.chat("m", "Hi", capacity="reserved", max_wait=0.5)
    assert (type(exc_info.value), exc_info.value.code) == (RateLimitError, "capacity_exceeded")
    model.enqueue_responses(make_chat_stream())
    async with live_client.chat_stream("m", "Hi", max_wait=0) as stream:
        assert (stream.endpoint, stream.overflow) == ("shared", "capacity")
    assert not any(request.json.keys() & {"capacity", "max_wait"} for request in model.requests)


@pytest.mark.parametrize(
    "invalid_options",
    [{"capacity": "cheap"}, {"max_wait": -1}, {"max_wait": "5"}, {"max_wait": float("nan")}],
)
async def test_invalid_capacity_or_max_wait_is_rejected_before_sending(gateway, chat_route, invalid_options):
    with pytest.raises(ValueError, match=next(iter(invalid_options))):
        await gateway.chat("m", "Hi", **invalid_options)
    assert not chat_route.called


async def test_exhausted_budget_raises_budget_exceeded_error_with_currency_amounts(live_client):
    for _ in range(2):
        await live_client.chat("m", "Hi", capacity="shared", max_tokens=8)
    with pytest.raises(BudgetExceededError) as exc_info:
        await live_client.chat("m", "Hi", capacity="shared", max_tokens=8)
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert (error.level, error.dimension, error.limit, error.used) == ("endpoint", "spend", 2.5, 2.0)
    assert (await live_client.endpoints.get("shared")).budget.remaining == Decimal("0.5")


async def test_response_lists_exceeded_shadow_limits(live_client, model):
    assert (await live_client.limits.set("chat", qpm=1, shadow=True)).shadow
    await live_client.limits.set("chat", user="alice", qpm=1, shadow=True)
    assert [(await live_client.chat("m", "Hi", max_wait=0)).shadow for _ in range(2)] == [
        (),
        ("service", "user"),
    ]
    model.enqueue_responses(make_chat_stream())
    async with live_client.chat_stream("m", "Hi", max_wait=0) as stream:
        assert stream.shadow == ("service", "user")


async def test_service_accepts_weighted_split_critical_principals_and_max_wait(live_client):
    route = ({"ptu": 80, "app": 20}, "shared")
    await live_client.services.create("small", models=["small"], route=route, critical=["bob"], max_wait=5)
    service = await live_client.services.update("small", headroom=0.2, max_waiting=10)
    settings = service.route, service.critical, service.headroom, service.max_wait, service.max_waiting
    assert settings == (route, ("bob",), 0.2, 5, 10)


@pytest.mark.parametrize("restriction", [{"capacity": "reserved"}, {"max_wait": 0}])
async def test_denied_restricted_request_pauses_only_requests_with_same_restriction(clock, restriction):
    def handle_request(request):
        if clock.elapsed < 30 and any(name.startswith("x-gateway") for name in request.headers):
            denied_requests.append(request)
            return httpx.Response(429, headers={"retry-after": "30"})
        return httpx.Response(200, content=make_completion().body)

    denied_requests = []
    async with AsyncGatewayClient(URL, transport=httpx.MockTransport(handle_request)) as client:
        first = asyncio.ensure_future(client.chat("m", "Hi", **restriction))
        await asyncio.sleep(1)
        second = asyncio.ensure_future(client.chat("m", "Hi", **restriction))
        await client.chat("m", "Hi")
        assert clock.elapsed < 2
        await asyncio.gather(first, second)
    assert len(denied_requests) == 1
