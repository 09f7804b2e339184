"""Streamed chat completions. The request is sent on `with`, or on the first iteration of a `for`."""

from collections.abc import AsyncGenerator, Generator, Iterator
from typing import Self, cast

import httpx
import msgspec

from gateway_client._errors import InvalidReplyError, StreamError
from gateway_client._sender import AnySender, AsyncSender, RequestSpec, Sender, parse_error_detail
from gateway_client._sse import Event, EventSplitter
from gateway_client.resources import chat
from gateway_client.resources.chat import FunctionCall, ToolCall, Usage


class StreamAccumulator:
    """Builds a completion from a stream's bytes, with no I/O. The attributes match those of `ChatReply`."""

    def __init__(self) -> None:
        self.headers = httpx.Headers()
        self.usage: Usage | None = None
        self.finish_reason: str | None = None
        self._splitter = EventSplitter()
        self._text_deltas: list[str] = []
        self._tool_calls: dict[int, ToolCall] = {}
        self._is_done = False

    @property
    def text(self) -> str:
        """The first choice's text received so far."""
        return "".join(self._text_deltas)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The tool calls received so far, each with its fragments joined."""
        return tuple(self._tool_calls.values())

    @property
    def endpoint(self) -> str | None:
        """The endpoint that serves the stream, once it is open."""
        return cast("str | None", self.headers.get("x-gateway-endpoint"))

    @property
    def overflow(self) -> str | None:
        """Why the primary endpoint does not serve the stream, or None if it does."""
        return cast("str | None", self.headers.get("x-gateway-overflow"))

    @property
    def shadow(self) -> tuple[str, ...]:
        """The levels of the shadow limits that would have denied the request."""
        return chat.parse_shadow_levels(self.headers)

    def _feed_bytes(self, chunk: bytes) -> Iterator[str]:
        """Yield the text deltas that `chunk` completes."""
        for event in self._splitter.feed(chunk):
            if event.data.strip() == b"[DONE]":
                self._is_done = True
            elif not self._is_done and (text := self._apply_event(event)):
                self._text_deltas.append(text)
                yield text

    def _check_complete(self, error: httpx.RequestError | None = None) -> None:
        """Raise if the byte stream ended, cleanly or with `error`, before the completion did."""
        # Some servers never send [DONE], but they close cleanly after a finish reason.
        if self._is_done or (self.finish_reason and not error):
            return
        if error:
            raise StreamError(f"The stream was interrupted: {str(error) or type(error).__name__}") from error
        content_type = self.headers.get("content-type", "text/event-stream")
        if not self._text_deltas and not content_type.startswith("text/event-stream"):
            raise InvalidReplyError(f"The response is {content_type}, not an event stream. Call chat().")
        raise StreamError("The stream ended without [DONE] or a finish_reason.")

    def _apply_event(self, event: Event) -> str:
        """Update the attributes from `event`, and return its text delta."""
        if event.name == b"error":
            raise _build_stream_error(event)
        try:
            document = msgspec.json.decode(event.data)
        except (ValueError, RecursionError) as error:
            if event.name not in (b"", b"message"):
                return ""  # A keep-alive, or another event type that is not a completion chunk.
            raise InvalidReplyError(f"A stream event is not JSON: {event.data[:100]!r}.") from error
        if isinstance(document, dict) and document.get("error"):
            raise _build_stream_error(event)
        completion = chat.parse_completion(document)
        self.usage = chat.update_usage(self.usage, completion.usage)
        first_choice = next((choice for choice in completion.choices or () if not choice.index), None)
        if first_choice is None:
            return ""
        self.finish_reason = first_choice.finish_reason or self.finish_reason
        if first_choice.delta is None:
            return ""
        for fragment in first_choice.delta.tool_calls or ():
            self._merge_tool_call(fragment)
        return first_choice.delta.text

    def _merge_tool_call(self, fragment: ToolCall) -> None:
        index = fragment.index
        if index is None:
            # A fragment with an id starts the next tool call, and any other continues the last one.
            index = len(self._tool_calls) - (0 if fragment.id else 1)
        previous = self._tool_calls.get(index, ToolCall())
        arguments = (previous.function.arguments or "") + (fragment.function.arguments or "")
        function = FunctionCall(previous.function.name or fragment.function.name, arguments)
        merged = ToolCall(previous.id or fragment.id, previous.type or fragment.type, function)
        self._tool_calls[index] = merged


def _build_stream_error(event: Event) -> StreamError:
    detail = parse_error_detail(event.data)
    return StreamError(f"The stream failed: {detail.message or 'the error has no message'}", detail=detail)


class _BaseChatStream[SenderT: AnySender](StreamAccumulator):
    def __init__(self, sender: SenderT, spec: RequestSpec[httpx.Response]) -> None:
        super().__init__()
        self._sender = sender
        self._spec = spec
        self._response: httpx.Response | None = None
        self._is_consumed = False

    def _mark_consumed(self) -> None:
        if self._is_consumed:
            raise StreamError("A stream can only be read once. The text received is in .text.")
        self._is_consumed = True


class ChatStream(_BaseChatStream[Sender]):
    """Yields a completion's text deltas, and fills `text`, `usage`, `endpoint` and the other attributes."""

    def __iter__(self) -> Generator[str]:
        self._mark_consumed()
        response = self._open_response()
        try:
            for chunk in response.iter_bytes():
                yield from self._feed_bytes(chunk)
        except httpx.RequestError as error:
            self._check_complete(error)
        finally:
            self.close()
        self._check_complete()

    def __enter__(self) -> Self:
        self._open_response()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the response, if it is still open."""
        self._is_consumed = True
        if self._response:
            self._response.close()

    def _open_response(self) -> httpx.Response:
        if self._response is None:
            self._response = self._sender.send(self._spec, stream=True)
            self.headers = self._response.headers
        return self._response


class AsyncChatStream(_BaseChatStream[AsyncSender]):
    """The equivalent of `ChatStream` for `async for` and `async with`."""

    async def __aiter__(self) -> AsyncGenerator[str]:
        self._mark_consumed()
        response = await self._open_response()
        try:
            async for chunk in response.aiter_bytes():
                for text in self._feed_bytes(chunk):
                    yield text
        except httpx.RequestError as error:
            self._check_complete(error)
        finally:
            await self.aclose()
        self._check_complete()

    async def __aenter__(self) -> Self:
        await self._open_response()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the response, if it is still open."""
        self._is_consumed = True
        if self._response:
            await self._response.aclose()

    async def _open_response(self) -> httpx.Response:
        if self._response is None:
            self._response = await self._sender.send(self._spec, stream=True)
            self.headers = self._response.headers
        return self._response
