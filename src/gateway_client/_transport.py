"""The retry transports, and the validation and proxy settings of an inner transport.

httpx and httpx2 have the same interface, but neither accepts the other's objects. So the mixins are generic,
and each concrete class names its library.
"""

import ipaddress
from collections.abc import Callable
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Any, ClassVar
from urllib.request import getproxies
from weakref import WeakValueDictionary

import httpx

from gateway_client._fork import ForkSafe, ForkSafeTransport, ProcessLocal
from gateway_client._pool import POOL_LIMITS, AsyncPerRequestPoolTransport, PerRequestPoolTransport
from gateway_client.retry.loop import send_with_retries, send_with_retries_async
from gateway_client.retry.policy import RetryPolicy
from gateway_client.retry.queue import QueueRegistry

# Clients that share a transport instance share its wrapper, which records whether any of them has used it.
_wrappers_by_transport_id: WeakValueDictionary[int, ForkSafeTransport] = WeakValueDictionary()


class TransportOwner:
    """The base of a class that sends requests through an inner transport."""

    _library: Any = httpx
    _base_transport_class: ClassVar[type]
    _default_transport_class: ClassVar[type]

    @classmethod
    def _create_transport(cls, transport: object = None, **default_options: Any) -> Any:
        """Return a fork-safe wrapper of `transport`: an instance, a factory, or None for the default."""
        if transport is None:
            limits = cls._library.Limits(**POOL_LIMITS)
            transport = partial(cls._default_transport_class, limits=limits, **default_options)
        if callable(transport) and not isinstance(transport, cls._base_transport_class):
            return ForkSafeTransport(lambda: cls._validate_transport(transport()), cls._library)
        wrapper = ForkSafeTransport(cls._validate_transport(transport), cls._library)
        return _wrappers_by_transport_id.setdefault(id(transport), wrapper)

    @classmethod
    def _validate_transport(cls, transport: object) -> object:
        if not isinstance(transport, cls._base_transport_class):
            raise TypeError(
                f"{cls.__name__} needs an {cls._library.__name__}.{cls._base_transport_class.__name__}, "
                f"and got {type(transport).__module__}.{type(transport).__name__}. "
                "Pass a transport of that type: httpx and httpx2 are incompatible, as are sync and async."
            )
        return transport


def read_environment_proxies() -> dict[str, str | None]:
    """Map httpx mount patterns to the environment's proxy URLs, or to None for a host in `NO_PROXY`.

    httpx applies the same rules itself, but only to a client that has no `transport`.
    """
    settings = getproxies()
    bypassed_hosts = [host.strip() for host in settings.get("no", "").split(",") if host.strip()]
    if "*" in bypassed_hosts:
        return {}
    proxies = {
        f"{scheme}://": url if "://" in url else f"http://{url}"
        for scheme in ("http", "https", "all")
        if (url := settings.get(scheme))
    }
    return {**proxies, **dict.fromkeys(map(_build_mount_pattern, bypassed_hosts))}


def _build_mount_pattern(host: str) -> str:
    if "://" in host:
        return host
    try:
        address = ipaddress.ip_address(host.partition("/")[0])
    except ValueError:
        # The wildcard adds the subdomains.
        return "all://localhost" if host.lower() == "localhost" else f"all://*{host}"
    return f"all://[{address}]" if address.version == 6 else f"all://{address}"


class _RetryTransportBase[TransportT](TransportOwner, ForkSafe):
    def __init__(
        self, transport: TransportT | Callable[[], TransportT] | None = None, retry: RetryPolicy | None = None
    ) -> None:
        """Wrap `transport`, or the result of calling it once per process, and retry according to `retry`."""
        self._transport = self._create_transport(transport)
        self._queues = ProcessLocal(partial(QueueRegistry, retry))

    def _validate_request(self, request: object, class_name: str) -> None:
        if not isinstance(request, self._library.Request):
            other_library, module = (
                ("httpx2", "gateway_client.httpx2") if self._library is httpx else ("httpx", "gateway_client")
            )
            raise TypeError(
                f"This {class_name} is for {self._library.__name__}, and was passed to an {other_library} "
                f"client. Use `from {module} import {class_name}`."
            )


class RetryMixin[TransportT](_RetryTransportBase[TransportT]):
    def handle_request(self, request: Any) -> Any:
        """Send `request` until it succeeds or the retry policy stops, and return the last response."""
        self._validate_request(request, "RetryTransport")
        request.read()
        return send_with_retries(self._queues.get(), request, self._send_attempt)

    def close(self) -> None:
        """Close the inner transport."""
        self._transport.close()

    def _send_attempt(self, request: Any) -> Any:
        response = self._transport.handle_request(request)
        if response.status_code >= 400 and not response.is_closed:
            # Buffer the raw bytes, so that the client can still decode the body.
            body = b""
            with closing(response.stream), suppress(self._library.TransportError):
                body = b"".join(response.stream)
            response.stream = self._library.ByteStream(body)
        return response


class AsyncRetryMixin[TransportT](_RetryTransportBase[TransportT]):
    async def handle_async_request(self, request: Any) -> Any:
        """Send `request` until it succeeds or the retry policy stops, and return the last response."""
        self._validate_request(request, "AsyncRetryTransport")
        await request.aread()
        return await send_with_retries_async(self._queues.get(), request, self._send_attempt)

    async def aclose(self) -> None:
        """Close the inner transport."""
        await self._transport.aclose()

    async def _send_attempt(self, request: Any) -> Any:
        response = await self._transport.handle_async_request(request)
        if response.status_code >= 400 and not response.is_closed:
            body = b""
            async with aclosing(response.stream):
                with suppress(self._library.TransportError):
                    body = b"".join([chunk async for chunk in response.stream])
            response.stream = self._library.ByteStream(body)
        return response


class RetryTransport(RetryMixin[httpx.BaseTransport], httpx.BaseTransport):
    """A retrying transport for `httpx.Client`. When retries are exhausted, it returns the last 429."""

    _base_transport_class = httpx.BaseTransport
    _default_transport_class = PerRequestPoolTransport


class AsyncRetryTransport(AsyncRetryMixin[httpx.AsyncBaseTransport], httpx.AsyncBaseTransport):
    """A retrying transport for `httpx.AsyncClient`. When retries are exhausted, it returns the last 429."""

    _base_transport_class = httpx.AsyncBaseTransport
    _default_transport_class = AsyncPerRequestPoolTransport
