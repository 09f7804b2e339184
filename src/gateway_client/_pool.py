"""The default transports, in which each request in flight has a connection pool to itself.

httpx's sync pool can close a connection as idle just after it has assigned it to another thread, and a POST
that fails that way is not safe to retry. Both of its pools also scan every connection on every request.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import httpx

from gateway_client._fork import wrap_response_stream

# Slow requests need many connections. A shared pool keeps few idle, because its work per request is
# quadratic in their number. They expire before uvicorn's 5 s keep-alive timeout, because a POST that is sent
# while the server closes the connection is not safe to retry.
POOL_LIMITS: dict[str, Any] = {
    "max_connections": 1000,
    "max_keepalive_connections": 20,
    "keepalive_expiry": 4.0,
}
MAX_IDLE_TRANSPORTS = 100
MAX_ASYNC_TRANSPORTS = 900
"""The task count is unbounded, so further requests share one pool of the remaining connections."""


class _TransportPool[TransportT: (httpx.HTTPTransport, httpx.AsyncHTTPTransport)]:
    """Tracks idle and active transports. It does no I/O: its owner closes the transports that it evicts."""

    def __init__(
        self, transport_class: type[TransportT], limits: httpx.Limits, proxy: str | None = None
    ) -> None:
        self.create_transport: Callable[..., TransportT] = partial(
            transport_class, verify=httpx.create_ssl_context(), limits=limits, proxy=proxy
        )
        self._keepalive_expiry = limits.keepalive_expiry or 0
        # The garbage collector can close an abandoned stream at any point. So the lock is reentrant, and
        # only its response keeps an active transport alive.
        self._lock = threading.RLock()
        self.active: WeakSet[TransportT] = WeakSet()
        self._idle: deque[tuple[float, TransportT]] = deque([(time.monotonic(), self.create_transport())])

    def acquire(self) -> TransportT:
        """Return the most recently released transport, or a new one."""
        with self._lock:
            transport = self._idle.pop()[1] if self._idle else self.create_transport()
            self.active.add(transport)
        return transport

    def release(self, transport: TransportT) -> list[TransportT]:
        """Mark `transport` as idle. Evict and return the idle transports that are expired or in excess."""
        evicted = []
        with self._lock:
            if transport in self.active:
                now = time.monotonic()
                self.active.remove(transport)
                self._idle.append((now, transport))
                while (
                    len(self._idle) > MAX_IDLE_TRANSPORTS or self._idle[0][0] < now - self._keepalive_expiry
                ):
                    evicted.append(self._idle.popleft()[1])
        return evicted

    def evict_all(self) -> list[TransportT]:
        with self._lock:
            evicted = [transport for _, transport in self._idle] + list(self.active)
            self._idle.clear()
            self.active.clear()
        return evicted


class PerRequestPoolTransport(httpx.BaseTransport):
    """Replaces `httpx.HTTPTransport`. It never waits for a connection: the thread count is the bound."""

    def __init__(self, limits: httpx.Limits, proxy: str | None = None) -> None:
        self._pool = _TransportPool(httpx.HTTPTransport, limits, proxy)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        transport = self._pool.acquire()
        try:
            response = transport.handle_request(request)
        except BaseException:
            self._release_transport(transport)
            raise
        wrap_response_stream(response, httpx, partial(self._release_transport, transport))
        return response

    def close(self) -> None:
        for transport in self._pool.evict_all():
            transport.close()

    def _release_transport(self, transport: httpx.HTTPTransport) -> None:
        for evicted in self._pool.release(transport):
            evicted.close()


class AsyncPerRequestPoolTransport(httpx.AsyncBaseTransport):
    """Replaces `httpx.AsyncHTTPTransport`."""

    def __init__(self, limits: httpx.Limits, proxy: str | None = None) -> None:
        self._pool = _TransportPool(httpx.AsyncHTTPTransport, limits, proxy)
        shared_limits = httpx.Limits(
            max_connections=max(1, (limits.max_connections or 0) - MAX_ASYNC_TRANSPORTS),
            max_keepalive_connections=limits.max_keepalive_connections,
            keepalive_expiry=limits.keepalive_expiry,
        )
        self._shared_transport = self._pool.create_transport(limits=shared_limits)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if len(self._pool.active) >= MAX_ASYNC_TRANSPORTS:
            return await self._shared_transport.handle_async_request(request)
        transport = self._pool.acquire()
        try:
            response = await transport.handle_async_request(request)
        except BaseException:
            await self._release_transport(transport)
            raise
        wrap_response_stream(response, httpx, partial(self._release_transport, transport))
        return response

    async def aclose(self) -> None:
        for transport in (*self._pool.evict_all(), self._shared_transport):
            await transport.aclose()

    async def _release_transport(self, transport: httpx.AsyncHTTPTransport) -> None:
        for evicted in self._pool.release(transport):
            await evicted.aclose()
