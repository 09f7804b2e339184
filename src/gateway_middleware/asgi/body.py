"""Reading request bodies, within limits on their size, their duration, and their total size in memory."""

import asyncio
import types
from collections.abc import Generator

from starlette.types import Message, Receive, Scope

from gateway_middleware.config import Config
from gateway_middleware.errors import ClientDisconnected, GatewayError

SMALL_BODY_BYTES = 64 * 1024
"""A body up to this size is not counted, so that uploads which fill the buffer never block a chat request."""

_MIN_CHUNK_BYTES = 1024
"""Chunks are joined up to this size, or a body that arrives bytewise would take many times its size."""


class RequestBodyReader:
    """Reads one worker's request bodies, and counts those that are in memory."""

    def __init__(self) -> None:
        self._buffered_bytes = 0

    async def read(self, scope: Scope, receive: Receive, config: Config, max_bytes: int) -> bytes:
        """Return the whole body. It counts against `max_buffered_bytes` until it is passed to `release`."""
        # Most bodies have already arrived, so the timer is set only if `receive` suspends. Setting it for
        # every request would add a seventh to `benchmarks.overhead`.
        receiving, message = receive().__await__(), None
        try:
            future = next(receiving)
        except StopIteration as result:
            message = result.value
            body: bytes = message.get("body", b"")
            if body and len(body) <= SMALL_BODY_BYTES <= max_bytes and not message.get("more_body"):
                return body
        try:
            async with asyncio.timeout(config.body_timeout) as timeout:
                message = message or await _resume(receiving, future)
                return await self._read_chunks(scope, receive, config, max_bytes, message)
        except TimeoutError:
            if not timeout.expired():
                raise
            reason = f"The request's body took more than {config.body_timeout:g} s to arrive."
            raise GatewayError(408, "body_timeout", reason, headers=[(b"connection", b"close")]) from None

    def release(self, body: bytes) -> None:
        """Stop counting `body`."""
        if len(body) > SMALL_BODY_BYTES:
            self._buffered_bytes -= len(body)

    async def _read_chunks(
        self, scope: Scope, receive: Receive, config: Config, max_bytes: int, message: Message
    ) -> bytes:
        chunks: list[bytes] = []
        size = counted_size = 0
        declared_size = _get_content_length(scope)
        try:
            while message["type"] == "http.request":
                chunk = message.get("body", b"")
                size += len(chunk)
                if chunks and len(chunks[-1]) + len(chunk) < _MIN_CHUNK_BYTES:
                    chunks[-1] += chunk
                else:
                    chunks.append(chunk)
                if max(size, declared_size) > max_bytes:
                    reason = f"The request's body is over the limit of {max_bytes:,} bytes."
                    raise GatewayError(413, "body_too_large", reason)
                if size > SMALL_BODY_BYTES:
                    self._buffered_bytes += size - counted_size
                    counted_size = size
                    if self._buffered_bytes > max(config.max_buffered_bytes, size):
                        reason = "The gateway's buffer for large request bodies is full. Try again shortly."
                        raise GatewayError(503, "overloaded", reason, headers=[(b"retry-after", b"1")])
                if not message.get("more_body"):
                    counted_size = 0
                    return b"".join(chunks)
                message = await receive()
            raise ClientDisconnected
        finally:
            self._buffered_bytes -= counted_size


@types.coroutine
def _resume(receiving: Generator[object, None, Message], future: object) -> Generator[object, None, Message]:
    """Finish awaiting `receiving`, which is suspended on `future`."""
    while True:
        try:
            try:
                yield future
            except BaseException as error:
                future = receiving.throw(error)
            else:
                future = next(receiving)
        except StopIteration as result:
            message: Message = result.value
            return message


def _get_content_length(scope: Scope) -> float:
    values = (value for name, value in scope["headers"] if name == b"content-length" and value.isdigit())
    return float(next(values, 0))
