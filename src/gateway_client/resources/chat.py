"""Chat completions: the request, the fields of OpenAI's response that the client reads, and the result."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import httpx
import msgspec

from gateway_client._errors import InvalidReplyError
from gateway_client._sender import RequestSpec, decode_json

Messages = str | Iterable[Mapping[str, Any]]
CapacityType = Literal["reserved", "shared"]


class FunctionCall(msgspec.Struct, frozen=True):
    """A function's name, and its arguments as the JSON text that the model generated."""

    name: str | None = None
    arguments: str | None = None


class ToolCall(msgspec.Struct, frozen=True):
    """A tool call by the model. In a stream it arrives in fragments that share an `index`."""

    id: str | None = None
    type: str | None = None
    function: FunctionCall = FunctionCall()
    index: int | None = None


class Message(msgspec.Struct, frozen=True):
    """The model's message, or in a stream a delta of it."""

    content: str | list[dict[str, Any]] | None = None
    tool_calls: tuple[ToolCall, ...] | None = None

    @property
    def text(self) -> str:
        """The content as plain text, without parts of other types such as reasoning."""
        if isinstance(self.content, list):
            return "".join(str(part.get("text") or "") for part in self.content if part.get("type") == "text")
        return self.content or ""


class Choice(msgspec.Struct, frozen=True):
    """One choice. A non-streamed response sets `message`, and a stream chunk sets `delta`."""

    index: int | None = None
    message: Message | None = None
    delta: Message | None = None
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct, frozen=True):
    cached_tokens: int | None = None


class TokenCounts(msgspec.Struct, frozen=True):
    """The `usage` object. In a stream each count is cumulative."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Completion(msgspec.Struct, frozen=True):
    """A non-streamed response, or one chunk of a stream."""

    choices: tuple[Choice, ...] | None = None
    usage: TokenCounts | None = None


class Usage(msgspec.Struct, frozen=True):
    """The token counts of a request. `cached_tokens` is part of `input_tokens`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input plus output tokens, which is what a token limit counts."""
        return self.input_tokens + self.output_tokens


class ChatReply(msgspec.Struct, frozen=True, kw_only=True):
    """A chat completion.

    Attributes:
        text: The first choice's text. It is empty when the model only calls tools.
        tool_calls: The first choice's tool calls.
        finish_reason: Why the model stopped, such as "stop", "length" or "tool_calls".
        usage: The token counts, or None if the endpoint did not report them.
        endpoint: The endpoint that served the request, or None if the server is not a gateway.
        overflow: Why the primary endpoint did not serve it, or None if it did.
        shadow: The levels of the shadow limits that would have denied the request.
        raw: The decoded JSON body.
        headers: The response headers.
    """

    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    usage: Usage | None = None
    endpoint: str | None = None
    overflow: str | None = None
    shadow: tuple[str, ...] = ()
    raw: dict[str, Any] = {}
    headers: httpx.Headers = msgspec.field(default_factory=httpx.Headers)


def build_chat_spec(
    model: str, messages: Messages, params: Mapping[str, Any], capacity: object, max_wait: object
) -> RequestSpec[httpx.Response]:
    headers = {}
    if capacity is not None:
        if capacity not in ("reserved", "shared"):
            raise ValueError(f"capacity must be 'reserved' or 'shared', not {capacity!r}.")
        headers["x-gateway-capacity"] = str(capacity)
    if max_wait is not None:
        if isinstance(max_wait, bool) or not isinstance(max_wait, int | float) or not max_wait >= 0:
            raise ValueError(f"max_wait must be a number of seconds, 0 or more, not {max_wait!r}.")
        headers["x-gateway-max-wait"] = str(max_wait)
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    params = {name: value for name, value in params.items() if value is not None}
    body = {"model": model, "messages": messages, **params}
    return RequestSpec("POST", "/v1/chat/completions", lambda response: response, json=body, headers=headers)


def parse_completion(document: object) -> Completion:
    """Convert the decoded JSON `document`, or raise `InvalidReplyError`."""
    try:
        return msgspec.convert(document, Completion, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidReplyError(f"The response is not a chat completion: {error}.") from error


def update_usage(usage: Usage | None, counts: TokenCounts | None) -> Usage | None:
    """Return `usage` with each reported value of `counts`. They are cumulative, so they replace it."""
    if counts is None:
        return usage
    cached_tokens = counts.prompt_tokens_details.cached_tokens if counts.prompt_tokens_details else None
    reported = (counts.prompt_tokens, counts.completion_tokens, cached_tokens)
    previous = msgspec.structs.astuple(usage or Usage())
    return Usage(*(old if new is None else new for old, new in zip(previous, reported, strict=True)))


def parse_shadow_levels(headers: httpx.Headers) -> tuple[str, ...]:
    return tuple(headers.get_list("x-gateway-shadow", split_commas=True))


def parse_chat_reply(response: httpx.Response) -> ChatReply:
    document = decode_json(dict[str, Any], response)
    completion = parse_completion(document)
    if not completion.choices:
        raise InvalidReplyError(f"The response has no choices. It begins {response.content[:200]!r}.")
    choice = completion.choices[0]
    message = choice.message or Message()
    return ChatReply(
        text=message.text,
        tool_calls=message.tool_calls or (),
        finish_reason=choice.finish_reason,
        usage=update_usage(None, completion.usage),
        endpoint=response.headers.get("x-gateway-endpoint"),
        overflow=response.headers.get("x-gateway-overflow"),
        shadow=parse_shadow_levels(response.headers),
        raw=document,
        headers=response.headers,
    )
