"""Defining an API method once, for both clients.

A method decorated with `@operation` returns a `RequestSpec[T]`. On a resource with a `Sender`, it becomes a
function that returns `T`. With an `AsyncSender`, it becomes a coroutine function with the same parameters.
A method decorated with `@paginated` returns the spec of a list's first page, and becomes a function that
returns an iterator or an `AsyncListing`. Type checkers see both forms.
"""

import functools
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from dataclasses import replace
from types import MethodType
from typing import Any, Concatenate, Self, overload
from urllib.parse import quote

from gateway_client._errors import InvalidReplyError
from gateway_client._sender import AnySender, AsyncSender, RequestSpec, Sender, decode_json
from gateway_client.wire.base import Page


class Resource[SenderT: AnySender]:
    """A group of API methods: a client, or one of its attributes. `mount` is the gateway's path prefix."""

    def __init__(self, sender: SenderT, mount: str) -> None:
        self._sender = sender
        self._api_root = f"{mount.rstrip('/')}/api"
        self._bound_operations: dict[object, object] = {}

    def _build_spec[T](
        self, method: str, segments: tuple[str, ...], body_type: type[T], **options: Any
    ) -> RequestSpec[T]:
        """Return a management request whose response is JSON of `body_type`, unless `options` has `parse`."""
        # Each name is validated and escaped, so that it cannot address another resource.
        for segment in segments:
            if segment in ("", ".", ".."):
                raise ValueError(f"{segment!r} cannot be a name or an id.")
        path = "/".join([self._api_root, *(quote(segment, safe="") for segment in segments)])
        parse = options.pop("parse", None) or functools.partial(decode_json, body_type)
        return RequestSpec(method, path, parse, is_management=True, **options)

    def _build_create_spec[T](
        self, segments: tuple[str, ...], body: object, body_type: type[T], idempotency_key: str | None
    ) -> RequestSpec[T]:
        headers = build_idempotency_header(idempotency_key)
        return self._build_spec("POST", segments, body_type, json=body, headers=headers)

    def _build_delete_spec(self, segments: tuple[str, ...], **options: Any) -> RequestSpec[None]:
        options.setdefault("headers", build_idempotency_header())
        return self._build_spec("DELETE", segments, type(None), parse=lambda response: None, **options)


def build_idempotency_header(idempotency_key: str | None = None) -> dict[str, str]:
    """Return the header with which a retried write gets the original response, not a 404, 409 or 412."""
    if idempotency_key is None:
        idempotency_key = os.urandom(16).hex()
    elif not (idempotency_key.strip() and idempotency_key.isascii() and idempotency_key.isprintable()):
        raise ValueError(f"idempotency_key must be printable ASCII, not {idempotency_key!r}.")
    return {"idempotency-key": idempotency_key.strip()}


class operation[**P, T]:
    """Turn a method that returns a `RequestSpec` into one that sends it."""

    def __init__(self, build_spec: Callable[Concatenate[Any, P], RequestSpec[T]]) -> None:
        self._build_spec = build_spec
        self.__doc__ = build_spec.__doc__

    @overload
    def __get__(self, resource: None, owner: type) -> Self: ...
    @overload
    def __get__(self, resource: Resource[Sender], owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, resource: Resource[AsyncSender], owner: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, resource: Resource[Any] | None, owner: type) -> object:
        if resource is None:
            return self
        # Binding on every access adds 2% to a request in `benchmarks.client_overhead`.
        if self not in resource._bound_operations:
            resource._bound_operations[self] = self._bind_to(resource)
        return resource._bound_operations[self]

    def _bind_to(self, resource: Resource[Any]) -> object:
        sender, build_spec = resource._sender, MethodType(self._build_spec, resource)

        def send(*args: Any, **kwargs: Any) -> Any:
            return sender.send(build_spec(*args, **kwargs))

        async def send_async(*args: Any, **kwargs: Any) -> Any:
            return await send(*args, **kwargs)

        return functools.wraps(build_spec)(send_async if isinstance(sender, AsyncSender) else send)


class AsyncListing[T]:
    """A paginated list. `async for` fetches one page at a time, and `await` returns every item."""

    def __init__(self, sender: AsyncSender, first_page_spec: RequestSpec[Page[T]]) -> None:
        self._sender = sender
        self._first_page_spec = first_page_spec

    async def __aiter__(self) -> AsyncIterator[T]:
        spec: RequestSpec[Page[T]] | None = self._first_page_spec
        while spec:
            page = await self._sender.send(spec)
            for item in page.items:
                yield item
            spec = _build_next_page_spec(spec, page)

    def __await__(self) -> Generator[Any, None, list[T]]:
        async def collect_items() -> list[T]:
            return [item async for item in self]

        return collect_items().__await__()


def _iterate_items[T](sender: Sender, spec: RequestSpec[Page[T]] | None) -> Iterator[T]:
    while spec:
        page = sender.send(spec)
        yield from page.items
        spec = _build_next_page_spec(spec, page)


def _build_next_page_spec[T](spec: RequestSpec[Page[T]], page: Page[T]) -> RequestSpec[Page[T]] | None:
    if page.next is None:
        return None
    params = spec.params or {}
    if page.next == params.get("cursor"):
        raise InvalidReplyError(
            f"{spec.path} returned the same page twice. "
            "Check that no proxy drops the query string or omits it from its cache key."
        )
    return replace(spec, params={**params, "cursor": page.next})


class paginated[**P, T]:
    """Turn a method that returns the `RequestSpec` of a first page into one that yields every item."""

    def __init__(self, build_spec: Callable[Concatenate[Any, P], RequestSpec[Page[T]]]) -> None:
        self._build_spec = build_spec
        self.__doc__ = build_spec.__doc__

    @overload
    def __get__(self, resource: None, owner: type) -> Self: ...
    @overload
    def __get__(self, resource: Resource[Sender], owner: type) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, resource: Resource[AsyncSender], owner: type) -> Callable[P, AsyncListing[T]]: ...
    def __get__(self, resource: Resource[Any] | None, owner: type) -> object:
        if resource is None:
            return self
        sender, build_spec = resource._sender, MethodType(self._build_spec, resource)
        iterate: Callable[..., object] = AsyncListing if isinstance(sender, AsyncSender) else _iterate_items
        return functools.wraps(build_spec)(
            lambda *args, **kwargs: iterate(sender, build_spec(*args, **kwargs))
        )
