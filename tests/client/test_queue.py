"""Batches against the real middleware, and against other servers' rate limiters, in virtual time."""

import asyncio
import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from starlette.responses import JSONResponse

from gateway_client import AsyncGatewayClient, GatewayClient, RateLimitError, RetryPolicy
from gateway_middleware import GatewayMiddleware
from tests.client.responses import COMPLETION, URL, make_denial, make_success

TOKENS_PER_REQUEST = 100


class SimulatedNetwork(httpx.AsyncBaseTransport):
    """Counts attempts, adds latency in each direction, and removes `hidden_headers` from responses."""

    def __init__(self, server, hidden_headers=()):
        self.server = server
        self.hidden_headers = hidden_headers
        self.attempt_count = 0
        self.random = random.Random(1)

    async def handle_async_request(self, request):
        self.attempt_count += 1
        await asyncio.sleep(self.random.uniform(0.001, 0.004))
        response = await self.server.handle_async_request(request)
        await asyncio.sleep(self.random.uniform(0.001, 0.004))
        for name in [name for name in response.headers if name.startswith(self.hidden_headers)]:
            del response.headers[name]
        return response


def make_gateway_transport(clock, limit=None, *, response_seconds=0.0, capacity=None):
    async def model(scope, receive, send):
        await asyncio.sleep(response_seconds)
        usage = {"prompt_tokens": 10, "completion_tokens": TOKENS_PER_REQUEST - 10}
        await JSONResponse({**COMPLETION, "usage": usage})(scope, receive, send)

    config = {"services": {"chat": {"limits": {"service": limit}} if limit else {}}}
    if capacity:
        config["endpoints"] = {"app": capacity}
    return httpx.ASGITransport(GatewayMiddleware(model, config=config, clock=clock.time))


def make_token_bucket(clock, per_minute, *, sends_headers):
    """A provider that refills continuously, as OpenAI and Anthropic do."""
    tokens, filled_at, rate = per_minute, 0, per_minute / 60

    def handle_request(request):
        nonlocal tokens, filled_at
        tokens, filled_at = min(per_minute, tokens + (clock.elapsed - filled_at) * rate), clock.elapsed
        admitted = tokens >= 1
        tokens -= admitted
        headers = {
            "x-ratelimit-limit-requests": str(per_minute),
            "x-ratelimit-remaining-requests": str(int(tokens)),
            "x-ratelimit-reset-requests": f"{(per_minute - tokens) / rate:.3f}s",
        }
        headers = headers if sends_headers else {}
        return (
            make_success(headers)
            if admitted
            else make_denial({**headers, "retry-after": f"{(1 - tokens) / rate}"})
        )

    return httpx.MockTransport(handle_request)


def make_client(transport, **policy):
    return AsyncGatewayClient(URL, transport=transport, retry=RetryPolicy(**policy))


async def send_batch(client, request_count):
    return await asyncio.gather(*(client.chat("m", "Hello", max_tokens=90) for _ in range(request_count)))


@pytest.mark.parametrize(
    ("limit", "request_count", "response_seconds", "min_seconds"),
    [
        pytest.param({"qpm": 60}, 500, 0, 480, id="500 requests at 60 QPM"),
        pytest.param({"requests": "50/second"}, 300, 0, 5, id="a short window"),
        pytest.param({"requests": "50/second"}, 300, 10, 15, id="responses slower than the window"),
        pytest.param({"qpm": 60}, 300, 200, 440, id="responses slower than the deadline"),
        pytest.param({"tpm": 60 * TOKENS_PER_REQUEST}, 300, 0, 240, id="tokens"),
        pytest.param({"tpm": 60 * TOKENS_PER_REQUEST}, 300, 20, 260, id="tokens with slow responses"),
        pytest.param({"requests": "5/second; 60/minute"}, 200, 0, 183, id="two windows"),
        pytest.param({"qpm": 2}, 20, 1, 541, id="a tiny limit"),
    ],
)
async def test_batch_finishes_promptly_with_few_wasted_attempts(
    clock, limit, request_count, response_seconds, min_seconds
):
    network = SimulatedNetwork(make_gateway_transport(clock, limit, response_seconds=response_seconds))
    await send_batch(make_client(network), request_count)
    assert clock.elapsed <= 1.25 * min_seconds
    assert network.attempt_count <= 2.2 * request_count + 10


@pytest.mark.parametrize("response_seconds", [0, 20])
async def test_batch_finishes_against_endpoint_capacity(clock, response_seconds):
    network = SimulatedNetwork(
        make_gateway_transport(clock, capacity={"qpm": 60}, response_seconds=response_seconds)
    )
    await send_batch(make_client(network), 300)
    assert clock.elapsed <= 1.25 * (240 + response_seconds)
    assert network.attempt_count <= 2.3 * 300


@pytest.mark.parametrize("response_seconds", [0, 20])
@pytest.mark.parametrize(
    "hidden_headers",
    [("x-ratelimit",), ("x-ratelimit", "retry-after-ms"), ("x-ratelimit", "retry-after")],
    ids=["only retry-after", "only whole seconds", "no headers"],
)
async def test_batch_finishes_with_missing_rate_limit_headers(clock, hidden_headers, response_seconds):
    network = SimulatedNetwork(
        make_gateway_transport(clock, {"qpm": 60}, response_seconds=response_seconds), hidden_headers
    )
    await send_batch(make_client(network), 300)
    assert clock.elapsed <= 1.3 * (240 + response_seconds)
    assert network.attempt_count <= 2.5 * 300


@pytest.mark.parametrize("sends_headers", [True, False])
@pytest.mark.parametrize("request_count", [80, 300])
async def test_batch_follows_token_bucket_refill(clock, request_count, sends_headers):
    network = SimulatedNetwork(make_token_bucket(clock, 60, sends_headers=sends_headers))
    await send_batch(make_client(network), request_count)
    assert clock.elapsed <= 1.25 * (request_count - 60)
    assert network.attempt_count <= 2.2 * request_count


@pytest.mark.parametrize("response_seconds", [0, 20])
async def test_clients_sharing_limit_saturate_it(clock, response_seconds):
    network = SimulatedNetwork(make_gateway_transport(clock, {"qpm": 60}, response_seconds=response_seconds))
    await asyncio.gather(*(send_batch(make_client(network), 120) for _ in range(3)))
    assert clock.elapsed <= 1.25 * (300 + response_seconds)
    assert network.attempt_count <= 2.3 * 360


async def test_sequential_workers_are_rarely_denied(clock):
    network = SimulatedNetwork(make_gateway_transport(clock, {"qpm": 60}, response_seconds=2))
    client = make_client(network)

    async def run_worker():
        for _ in range(30):
            await send_batch(client, 1)

    await asyncio.gather(*(run_worker() for _ in range(10)))
    assert clock.elapsed <= 1.25 * 252
    assert network.attempt_count <= 1.15 * 300


async def test_single_denial_does_not_serialize_slow_requests(clock):
    first_response = iter([make_denial({"retry-after": "1"})])

    async def handle_request(request):
        return next(first_response, None) or await asyncio.sleep(30, make_success())

    await send_batch(make_client(httpx.MockTransport(handle_request)), 500)
    assert clock.elapsed < 33


async def test_queue_accelerates_when_limit_is_removed(clock):
    network = SimulatedNetwork(make_gateway_transport(clock, {"qpm": 10}, response_seconds=5))
    batch_task = asyncio.create_task(send_batch(make_client(network), 400))
    await asyncio.sleep(150)
    network.server = make_gateway_transport(clock, response_seconds=5)
    await batch_task
    assert clock.elapsed < 220


@pytest.mark.parametrize(
    "other_request",
    [
        {"url": "/v1/chat/completions", "json": {"model": "other"}},
        {"url": "/v1/embeddings", "json": {"model": "m"}},
        {"url": "/v1/chat/completions", "json": {"model": "m"}, "headers": {"x-api-key": "other"}},
    ],
    ids=["model", "path", "credential"],
)
async def test_denial_delays_only_requests_with_same_queue_key(clock, other_request):
    first_response = iter([make_denial({"retry-after": "60"})])
    client = make_client(httpx.MockTransport(lambda request: next(first_response, None) or make_success()))
    queued_task = asyncio.create_task(send_batch(client, 1))
    await asyncio.sleep(1)
    await client.request(
        "POST", other_request["url"], json=other_request["json"], headers=other_request.get("headers")
    )
    assert clock.elapsed < 2
    await send_batch(client, 1)
    assert clock.elapsed > 60
    await queued_task


async def test_requests_are_sent_in_fifo_order(clock):
    client, finished = make_client(make_gateway_transport(clock, {"qpm": 1})), []

    async def send_request(index):
        await asyncio.sleep(index)
        await send_batch(client, 1)
        finished.append(index)

    await asyncio.gather(*map(send_request, range(6)))
    assert finished == list(range(6))


@pytest.mark.parametrize("headers", [{}, {"retry-after": "5"}])
@pytest.mark.parametrize("denial_seconds", [0, 3])
async def test_stalled_queue_fails_every_request_by_deadline(clock, headers, denial_seconds):
    network = SimulatedNetwork(
        httpx.MockTransport(lambda request: asyncio.sleep(denial_seconds, make_denial(headers)))
    )
    client = make_client(network)
    outcomes = await asyncio.gather(*(send_batch(client, 1) for _ in range(100)), return_exceptions=True)
    assert all(isinstance(outcome, RateLimitError) for outcome in outcomes)
    assert 100 < clock.elapsed < 125
    assert network.attempt_count < 500


@pytest.mark.parametrize("headers", [{}, {"retry-after": "1"}])
async def test_always_denied_request_does_not_block_others(clock, headers):
    client = make_client(
        httpx.MockTransport(
            lambda request: make_denial(headers) if b"Huge" in request.content else make_success()
        )
    )
    denied_task = asyncio.create_task(client.chat("m", "Huge"))
    await asyncio.sleep(0.1)
    await send_batch(client, 50)
    assert clock.elapsed < 10
    with pytest.raises(RateLimitError):
        await denied_task


async def test_pace_equal_to_limit_causes_few_denials(clock):
    network = SimulatedNetwork(make_gateway_transport(clock, {"qpm": 60}))
    await send_batch(make_client(network, pace="60/minute"), 240)
    assert network.attempt_count <= 1.1 * 240


async def test_stale_queues_are_evicted(clock):
    responses = itertools.cycle([make_denial, make_success])
    client = make_client(httpx.MockTransport(lambda request: next(responses)()))

    async def count_allocated_blocks(models):
        for model in models:
            await client.chat(f"model-{model}", "Hello")
            await asyncio.sleep(1)
        gc.collect()
        return sys.getallocatedblocks()

    before = await count_allocated_blocks(range(200))
    assert await count_allocated_blocks(range(200, 700)) - before < 2000


def test_threads_share_queue_and_all_finish():
    count = itertools.count()
    server = httpx.MockTransport(lambda request: make_success() if next(count) % 5 else make_denial())
    with GatewayClient(URL, transport=server) as client, ThreadPoolExecutor(16) as executor:
        texts = list(executor.map(lambda _: client.chat("m", "Hello").text, range(100)))
    assert texts == ["Hi"] * 100


@pytest.mark.parametrize("pace", [None, "100/minute"])
async def test_requests_are_not_queued_when_retries_are_disabled(clock, pace):
    retry = RetryPolicy(max_attempts=1, pace=pace)
    async with AsyncGatewayClient(
        URL, transport=make_gateway_transport(clock, {"qpm": 2}), retry=retry
    ) as client:
        for _ in range(2):
            await client.chat("m", "Hi")
        for _ in range(3):
            with pytest.raises(RateLimitError, match="2 of 2 requests"):
                await client.chat("m", "Hi")
    assert clock.elapsed < 1
