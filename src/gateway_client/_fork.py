"""Fork safety: a forked child never uses or closes the connections, locks and queues of its parent.

Two processes that share a socket read each other's responses. Closing it is no safer: an async close sends
a shutdown, and unregisters the socket from the parent's selector. So a child builds its own state on first
use, and leaves the inherited state untouched.
"""

import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

_fork_count = 0
_fork_lock = threading.RLock()


def _reset_after_fork() -> None:
    global _fork_count, _fork_lock
    _fork_count += 1
    _fork_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _fork_lock.acquire(),
        after_in_parent=lambda: _fork_lock.release(),
        after_in_child=_reset_after_fork,
    )


def block_forks() -> AbstractContextManager[object]:
    """Return a lock that delays `os.fork()`. A child that is forked during an import deadlocks on it."""
    return _fork_lock


def _get_process_key() -> tuple[int, int]:
    # A descendant can reuse a pid, and a fork from C code skips the hooks, so neither suffices alone.
    return os.getpid(), _fork_count


class ProcessLocal[T]:
    """A value that `factory` creates at once, and again in each forked child that asks for it."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        # Inherited values stay referenced, so that their finalizers do not run in the child.
        self._values = {_get_process_key(): factory()}

    def get(self) -> T:
        """Return the value of the current process, and create it if necessary."""
        key = _get_process_key()
        if key not in self._values:
            with block_forks():
                if key not in self._values:
                    self._values[key] = self._factory()
        return self._values[key]

    def get_if_created(self) -> T | None:
        """Return the value of the current process, or None if it has none."""
        return self._values.get(_get_process_key())


class _ResponseStream:
    """A response body that only the process that requested it can read or close."""

    def __init__(self, stream: Any, on_close: Callable[[], Any], read_error_class: type[Exception]) -> None:
        self._stream = stream
        self._on_close = on_close
        self._read_error_class = read_error_class
        self._process_key = _get_process_key()
        self._is_closed = False

    def __iter__(self) -> Iterator[bytes]:
        self._check_process()
        # An attribute, because finalizing the iterator closes the connection.
        self._chunks = iter(self._stream)
        for chunk in self._chunks:
            yield chunk
            self._check_process()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._check_process()
        self._async_chunks = aiter(self._stream)
        async for chunk in self._async_chunks:
            yield chunk
            self._check_process()

    def close(self) -> None:
        if self._begin_close():
            try:
                self._stream.close()
            finally:
                self._on_close()

    async def aclose(self) -> None:
        if self._begin_close():
            try:
                await self._stream.aclose()
            finally:
                await self._on_close()

    def _begin_close(self) -> bool:
        # Only the first close counts: by the second, the connection may belong to another request.
        was_closed, self._is_closed = self._is_closed, True
        return not was_closed and self._process_key == _get_process_key()

    def _check_process(self) -> None:
        if self._process_key != _get_process_key():
            raise self._read_error_class(
                "The response was opened before a fork, so only the parent process can read it."
            )


@functools.cache
def _get_stream_class(library: Any) -> type:
    return type("ResponseStream", (_ResponseStream, library.SyncByteStream, library.AsyncByteStream), {})


def wrap_response_stream(response: Any, library: Any, on_close: Callable[[], Any]) -> None:
    """Bind the body of `response` to this process, and call `on_close` once when it is closed.

    `library` is httpx or httpx2. For an async response, the result of `on_close` is awaited.
    """
    response.stream = _get_stream_class(library)(response.stream, on_close, library.ReadError)


class ForkSafe:
    """Marks a transport that keeps its own connections apart across a fork."""


class ForkSafeTransport(ForkSafe):
    """A sync or async transport of `library` that delegates to one inner transport per process.

    `transport` is a factory, which is called once per process, or an instance. An instance cannot be
    rebuilt, so a child reuses it only where `_adopt_instance` finds that safe.
    """

    def __init__(self, transport: Any, library: Any) -> None:
        self._library = library
        is_instance = isinstance(transport, library.BaseTransport | library.AsyncBaseTransport)
        self._was_used = False
        self._in_flight: WeakSet[object] = WeakSet()
        self._transports: ProcessLocal[Any] = ProcessLocal(
            functools.partial(self._adopt_instance, transport) if is_instance else transport
        )
        self._is_stateless = isinstance(
            self._transports.get(),
            ForkSafe | library.MockTransport | library.ASGITransport | library.WSGITransport,
        )

    def handle_request(self, request: Any) -> Any:
        transport = self._transports.get()
        if self._is_stateless:
            return transport.handle_request(request)
        self._was_used = True
        self._in_flight.add(request)
        try:
            response = transport.handle_request(request)
        except BaseException:
            self._in_flight.discard(request)
            raise
        wrap_response_stream(response, self._library, lambda: self._in_flight.discard(request))
        return response

    async def handle_async_request(self, request: Any) -> Any:
        transport = self._transports.get()
        if self._is_stateless:
            return await transport.handle_async_request(request)
        self._was_used = True
        response = await transport.handle_async_request(request)
        wrap_response_stream(response, self._library, _do_nothing)
        return response

    def close(self) -> None:
        if (transport := self._transports.get_if_created()) is not None:
            transport.close()

    async def aclose(self) -> None:
        if (transport := self._transports.get_if_created()) is not None:
            await transport.aclose()

    def _adopt_instance(self, transport: Any) -> Any:
        if not self._was_used:
            return transport
        if isinstance(transport, self._library.HTTPTransport) and not self._in_flight:
            # With no request in flight, none of its locks is held. A sync close releases only this
            # process's file descriptors and sends nothing, and the next request reconnects.
            transport.close()
            return transport
        name = type(transport).__name__
        raise RuntimeError(
            f"This {name} was in use before a fork, so its connections belong to the parent process. "
            f"Pass a factory, which is called once per process: transport=lambda: {name}(...)."
        )


async def _do_nothing() -> None:
    pass
