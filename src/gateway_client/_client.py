"""The sync and async clients."""

import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import httpx

from gateway_client._operation import Resource, operation
from gateway_client._pool import AsyncPerRequestPoolTransport, PerRequestPoolTransport
from gateway_client._sender import AnySender, AsyncSender, RequestSpec, Sender
from gateway_client._transport import TransportOwner, read_environment_proxies
from gateway_client.resources.chat import CapacityType, ChatReply, Messages, build_chat_spec, parse_chat_reply
from gateway_client.resources.chat_stream import AsyncChatStream, ChatStream
from gateway_client.resources.reports import AuditResource, MetricsResource, StatementsResource, UsageResource
from gateway_client.resources.reservations import EndpointsResource, ModelsResource, ReservationsResource
from gateway_client.resources.services import LimitsResource, ServicesResource
from gateway_client.retry.policy import RetryPolicy

# A reasoning model can take minutes to send its first byte.
_DEFAULT_TIMEOUT = httpx.Timeout(600.0, connect=10.0)


def _resolve_base_url(base_url: str | None) -> str:
    base_url = (base_url or os.environ.get("GATEWAY_URL", "")).strip()
    if not base_url:
        raise ValueError("No gateway URL: pass base_url or set GATEWAY_URL.")
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise ValueError(f"The gateway URL must look like 'http://localhost:8000', not {base_url!r}.")
    # Accept the openai package's `base_url` too, which ends in /v1.
    return base_url.rstrip("/").removesuffix("/v1")


def _build_default_headers(api_key: str | None, headers: Mapping[str, str] | None) -> httpx.Headers:
    api_key = (os.environ.get("GATEWAY_API_KEY", "") if api_key is None else api_key).strip()
    if not (api_key.isascii() and api_key.isprintable()):
        # Validated here, because the HTTP library's error message would contain the key.
        raise ValueError("The API key has a character that is invalid in a header. Check how it was copied.")
    default_headers = httpx.Headers({"authorization": f"Bearer {api_key}"} if api_key else None)
    default_headers.update(headers)
    return default_headers


class _BaseClient[SenderT: AnySender, TransportT, StreamT](Resource[SenderT], TransportOwner):
    _sender_class: ClassVar[type]
    _stream_class: Callable[[SenderT, RequestSpec[httpx.Response]], StreamT]

    def __init__(
        self,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        retry: RetryPolicy | None = None,
        transport: TransportT | Callable[[], TransportT] | None = None,
        timeout: float | httpx.Timeout | None = _DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
        mount: str = "/gateway",
    ) -> None:
        """Create a client. No connection is opened until the first request.

        Args:
            base_url: The gateway's root URL. The default is `GATEWAY_URL`.
            api_key: Sent as a bearer token. The default is `GATEWAY_API_KEY`, if that is set.
            retry: The retry deadline, backoff and client-side rate limit.
            transport: The httpx transport for each attempt, or a factory that is called once per process.
            timeout: The timeout of each attempt. The default is 10 seconds to connect and 600 per read.
            headers: Sent with every request.
            mount: The config's `mount`, which is the path prefix of the management API.
        """
        proxies = read_environment_proxies() if transport is None else {}
        sender: SenderT = self._sender_class(
            _resolve_base_url(base_url),
            retry,
            headers=_build_default_headers(api_key, headers),
            timeout=timeout,
            transport=self._create_transport(transport),
            mounts={pattern: url and self._create_transport(proxy=url) for pattern, url in proxies.items()},
        )
        super().__init__(sender, mount)
        self.models = ModelsResource(sender, mount)
        self.endpoints = EndpointsResource(sender, mount)
        self.reservations = ReservationsResource(sender, mount)
        self.services = ServicesResource(sender, mount)
        self.limits = LimitsResource(sender, mount)
        self.metrics = MetricsResource(sender, mount)
        self.usage = UsageResource(sender, mount)
        self.statements = StatementsResource(sender, mount)
        self.audit = AuditResource(sender, mount)

    @property
    def base_url(self) -> str:
        """The URL to which request paths are appended."""
        return self._sender.base_url

    @operation
    def chat(
        self,
        /,
        model: str,
        messages: Messages,
        *,
        capacity: CapacityType | None = None,
        max_wait: float | None = None,
        **params: Any,
    ) -> RequestSpec[ChatReply]:
        """Create a chat completion.

        Args:
            model: The model's name.
            messages: Messages in OpenAI's format, or a string for one user message.
            capacity: "reserved" never overflows, and "shared" skips reserved endpoints.
            max_wait: Lowers the gateway's queue timeout for this request, in seconds.
            params: Added to the request body, unless None.
        """
        if params.get("stream"):
            raise ValueError("chat() does not accept stream=True. To stream, call chat_stream().")
        return build_chat_spec(model, messages, params, capacity, max_wait).map_result(parse_chat_reply)

    def chat_stream(
        self,
        /,
        model: str,
        messages: Messages,
        *,
        capacity: CapacityType | None = None,
        max_wait: float | None = None,
        **params: Any,
    ) -> StreamT:
        """Stream a chat completion, with the arguments of `chat`. Iterate the result, or enter it first."""
        params = {"stream_options": {"include_usage": True}, **params, "stream": True}
        return self._stream_class(self._sender, build_chat_spec(model, messages, params, capacity, max_wait))

    @operation
    def request(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        content: bytes | str | None = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | httpx.Timeout | None = None,
    ) -> RequestSpec[httpx.Response]:
        """Send any other request with the same API key, retries and errors, and return the response."""
        if json is not None and content is not None:
            raise ValueError("A request has one body: pass json or content, not both.")
        if not isinstance(content, bytes | str | None):
            raise TypeError("content must be bytes or str, so that it can be sent again. Read it first.")
        return RequestSpec(method, path, lambda response: response, json, content, params, headers, timeout)


class GatewayClient(_BaseClient[Sender, httpx.BaseTransport, ChatStream]):
    """A sync client that retries rate-limited requests. Threads that share one also share its queue."""

    _sender_class = Sender
    _stream_class = ChatStream
    _base_transport_class = httpx.BaseTransport
    _default_transport_class = PerRequestPoolTransport

    def close(self) -> None:
        """Close the connections that the client opened in this process."""
        self._sender.http_client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncGatewayClient(_BaseClient[AsyncSender, httpx.AsyncBaseTransport, AsyncChatStream]):
    """An async client that retries rate-limited requests. Share one between the tasks of an event loop."""

    _sender_class = AsyncSender
    _stream_class = AsyncChatStream
    _base_transport_class = httpx.AsyncBaseTransport
    _default_transport_class = AsyncPerRequestPoolTransport

    async def aclose(self) -> None:
        """Close the connections that the client opened in this process."""
        await self._sender.http_client.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
