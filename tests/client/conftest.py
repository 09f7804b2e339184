import asyncio
import inspect
import random
import time

import pytest
import respx

from gateway_client import AsyncGatewayClient, GatewayClient, RetryPolicy
from tests.client.responses import URL


class VirtualClock:
    """Virtual time: whenever every task is waiting, it advances to the next timer."""

    def __init__(self) -> None:
        self.elapsed = 0.0

    def monotonic(self) -> float:
        return 1000 + self.elapsed

    def time(self) -> float:
        return 1_800_000_000 + self.elapsed


@pytest.fixture
async def clock(monkeypatch):
    clock = VirtualClock()
    random.seed(0)  # Makes the jitter deterministic.
    selector = asyncio.get_running_loop()._selector
    select = selector.select

    def select_and_advance(timeout):
        if timeout is None:
            events = select(5)
            assert events, "every task is waiting, and no timer is set"
            return events
        clock.elapsed += timeout + 1e-6
        return select(0)

    with monkeypatch.context() as patch:
        patch.setattr(selector, "select", select_and_advance)
        patch.setattr(time, "monotonic", clock.monotonic)
        patch.setattr(time, "time", clock.time)
        yield clock


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    monkeypatch.delenv("GATEWAY_URL", raising=False)
    monkeypatch.delenv("GATEWAY_API_KEY", raising=False)


@pytest.fixture
def server():
    with respx.mock(base_url=URL, assert_all_called=False) as router:
        yield router


@pytest.fixture
def chat_route(server):
    return server.post("/v1/chat/completions")


class AwaitableClient:
    """An async interface to either client, so that one test covers both."""

    def __init__(self, client) -> None:
        self.client = client

    async def chat(self, *args, **kwargs):
        return await self._resolve_result(self.client.chat(*args, **kwargs))

    async def request(self, *args, **kwargs):
        return await self._resolve_result(self.client.request(*args, **kwargs))

    async def read_stream(self, stream) -> list[str]:
        return list(stream) if isinstance(self.client, GatewayClient) else [chunk async for chunk in stream]

    @staticmethod
    async def _resolve_result(value):
        return await value if inspect.isawaitable(value) else value


@pytest.fixture(params=["sync", "async"])
async def gateway(request):
    """The sync or async client, with its default transport and a 1 ms backoff."""
    retry = RetryPolicy(initial_backoff=0.001, max_attempts=3)
    if request.param == "sync":
        with GatewayClient(URL, "secret", retry=retry) as client:
            yield AwaitableClient(client)
    else:
        async with AsyncGatewayClient(URL, "secret", retry=retry) as client:
            yield AwaitableClient(client)
