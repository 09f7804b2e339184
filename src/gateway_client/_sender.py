"""Sending a `RequestSpec`, sync or async: encoding, retries, and the mapping of failures to exceptions."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, cast

import httpx
import msgspec

from gateway_client import _errors as errors
from gateway_client._fork import ProcessLocal
from gateway_client.retry.headers import parse_retry_after
from gateway_client.retry.loop import send_with_retries, send_with_retries_async
from gateway_client.retry.policy import RetryPolicy, is_connect_error
from gateway_client.retry.queue import QueueRegistry
from gateway_client.wire.errors import ErrorDetail

_MAX_QUOTED_BYTES = 300
_ERROR_CLASS_BY_STATUS: dict[int, type[errors.StatusError]] = {
    400: errors.InvalidRequestError,
    401: errors.AuthenticationError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    412: errors.ConflictError,
    413: errors.InvalidRequestError,
    422: errors.InvalidRequestError,
    429: errors.RateLimitError,
}
# A class is named after its code: "name_taken" selects `NameTakenError`.
ERROR_CLASS_BY_CODE: dict[str | None, type[errors.StatusError]] = {
    "_".join(re.findall("[A-Z][a-z]+", subclass.__name__.removesuffix("Error"))).lower(): subclass
    for base_class in errors.StatusError.__subclasses__()
    for subclass in base_class.__subclasses__()
}


@dataclass(slots=True)
class RequestSpec[T]:
    """A request that either client can send, and how to `parse` a 2xx response. None `params` are omitted."""

    method: str
    path: str
    parse: Callable[[httpx.Response], T]
    json: Any = None
    content: bytes | str | None = None
    params: Mapping[str, Any] | None = None
    headers: Mapping[str, str] | None = None
    timeout: float | httpx.Timeout | None = None
    is_management: bool = False

    def map_result[U](self, convert: Callable[[T], U]) -> RequestSpec[U]:
        """Return the same request, with `convert` applied to its parsed result."""
        return replace(cast("RequestSpec[U]", self), parse=lambda response: convert(self.parse(response)))

    def parse_response(self, response: httpx.Response) -> T:
        if not response.is_success:
            raise _build_status_error(response, is_management=self.is_management)
        return self.parse(response)


def decode_json[T](body_type: type[T], response: httpx.Response) -> T:
    """Decode the body of `response` as `body_type`, or raise `InvalidReplyError`."""
    try:
        return msgspec.json.decode(response.content, type=body_type)
    except ValueError as error:
        raise errors.InvalidReplyError(
            f"The response from {response.url.path} cannot be decoded: {error}. "
            f"It begins {response.content[:100]!r}. Check that base_url is the gateway's URL."
        ) from error


def _convert_to_builtin(value: object) -> object:
    """Convert any mapping, or a pydantic model such as an openai message, for JSON encoding."""
    if isinstance(value, Mapping):
        return dict(value)
    if model_dump := getattr(value, "model_dump", None):
        return model_dump(mode="json", exclude_unset=True)
    raise TypeError(f"A {type(value).__name__} cannot be encoded as JSON.")


def parse_error_detail(body: bytes) -> ErrorDetail:
    """Parse the gateway's error envelope, or the recognizable fields of another server's error `body`."""
    try:
        document = msgspec.json.decode(body)
    except ValueError, RecursionError:
        document = None
    error = document.get("error", document.get("detail", document)) if isinstance(document, dict) else None
    fields: dict[str, Any] = {"message": error} if isinstance(error, str) else {}
    if isinstance(error, dict):
        # Convert each field separately, so that one of an unexpected type does not discard the others.
        for field in msgspec.structs.fields(ErrorDetail):
            if field.name in error:
                with suppress(msgspec.ValidationError):
                    fields[field.name] = msgspec.convert(error[field.name], field.type, strict=False)
    if not fields.get("message"):
        fields["message"] = body[:_MAX_QUOTED_BYTES].decode(errors="replace").strip()
    return ErrorDetail(**fields)


def _build_status_error(response: httpx.Response, *, is_management: bool) -> errors.StatusError:
    """Return the error for a non-2xx `response` whose body has been read."""
    status = response.status_code
    detail = parse_error_detail(response.content)
    if (retry_after := parse_retry_after(response.headers)) is not None:
        detail = msgspec.structs.replace(detail, retry_after=retry_after)
    default_class = errors.ServerError if status >= 500 else errors.StatusError
    error_class = _ERROR_CLASS_BY_STATUS.get(status, default_class)
    # Another server may send one of the gateway's codes with a different status, which takes precedence.
    if (subclass := ERROR_CLASS_BY_CODE.get(detail.code)) and subclass.__base__ is error_class:
        error_class = subclass
    reason = detail.message or response.reason_phrase
    # The management API's errors have a code and `cache-control`. A standalone gateway's 404 has only a code.
    if is_management and status in (404, 405) and not (detail.code and "cache-control" in response.headers):
        reason = (
            f"No management API is served at {response.url.path}. Check the URL, that the config sets "
            "`admins`, and that `mount` matches the config's."
        )
    if response.has_redirect_location:
        reason = f"Redirected to {response.headers['location']}. Redirects are not followed: use that URL."
    return error_class(
        f"{reason} (HTTP {status})",
        detail=detail,
        status_code=status,
        headers=response.headers,
        body=response.content,
    )


def _build_transport_error(error: httpx.RequestError, request: httpx.Request) -> errors.GatewayError:
    """Return the client's equivalent of the httpx `error` that `request` raised."""
    # The message is likely to be logged, so it omits the query string and any credentials.
    target = f"{request.method} {request.url.copy_with(query=None, username=None, password=None)}"
    cause = str(error) or type(error).__name__
    if is_connect_error(error):
        return errors.UnreachableError(f"{target} could not connect: {cause}. Check the URL and the server.")
    if isinstance(error, httpx.TimeoutException):
        return errors.ReplyTimeoutError(f"{target} timed out: {cause}. Increase timeout= to wait longer.")
    if isinstance(error, httpx.DecodingError):
        return errors.InvalidReplyError(f"{target} returned a body that cannot be decompressed: {cause}.")
    return errors.TransportError(f"{target} received no complete response: {cause}")


@contextmanager
def _translate_errors(request: httpx.Request) -> Iterator[None]:
    """Convert httpx errors to the client's, and attach the idempotency key of `request` to every error."""
    try:
        try:
            yield
        except httpx.RequestError as error:
            raise _build_transport_error(error, request) from error
    except errors.GatewayError as error:
        error.idempotency_key = request.headers.get("idempotency-key")
        raise


class _BaseSender[HttpClientT: (httpx.Client, httpx.AsyncClient)]:
    _client_class: ClassVar[type]

    def __init__(self, base_url: str, retry: RetryPolicy | None, **http_options: Any) -> None:
        self.base_url = base_url
        # Retries wrap the httpx client and not its transport, so that they cover a truncated response body.
        self._queues = ProcessLocal(partial(QueueRegistry, retry))
        # The httpx client is per process, because its cookie jar has a lock.
        self._clients: ProcessLocal[HttpClientT] = ProcessLocal(partial(self._client_class, **http_options))

    @property
    def http_client(self) -> HttpClientT:
        return self._clients.get()

    def _build_request(self, spec: RequestSpec[Any]) -> httpx.Request:
        if spec.path.startswith(("http://", "https://")):
            raise ValueError(f"Pass a path such as '/v1/models', not the URL {spec.path!r}.")
        content = spec.content
        if spec.json is not None:
            content = msgspec.json.encode(spec.json, enc_hook=_convert_to_builtin)
        params = {key: value for key, value in (spec.params or {}).items() if value is not None}
        request = self.http_client.build_request(
            spec.method,
            f"{self.base_url}/{spec.path.lstrip('/')}",
            content=content,
            params=params if spec.params else None,
            headers=spec.headers,
            timeout=httpx.USE_CLIENT_DEFAULT if spec.timeout is None else spec.timeout,
        )
        if spec.json is not None:
            request.headers.setdefault("content-type", "application/json")
        return request


class Sender(_BaseSender[httpx.Client]):
    _client_class = httpx.Client

    def send[T](self, spec: RequestSpec[T], *, stream: bool = False) -> T:
        """Send `spec` and parse the response. With `stream`, the body of a 2xx response is left unread."""
        request = self._build_request(spec)
        send_attempt = self._open_stream if stream else self.http_client.send
        with _translate_errors(request):
            response = send_with_retries(self._queues.get(), request, send_attempt)
            return spec.parse_response(response)

    def _open_stream(self, request: httpx.Request) -> httpx.Response:
        response = self.http_client.send(request, stream=True)
        if not response.is_success:
            with closing(response):
                response.read()
        return response


class AsyncSender(_BaseSender[httpx.AsyncClient]):
    _client_class = httpx.AsyncClient

    async def send[T](self, spec: RequestSpec[T], *, stream: bool = False) -> T:
        """Send `spec` and parse the response. With `stream`, the body of a 2xx response is left unread."""
        request = self._build_request(spec)
        send_attempt = self._open_stream if stream else self.http_client.send
        with _translate_errors(request):
            response = await send_with_retries_async(self._queues.get(), request, send_attempt)
            return spec.parse_response(response)

    async def _open_stream(self, request: httpx.Request) -> httpx.Response:
        response = await self.http_client.send(request, stream=True)
        if not response.is_success:
            async with aclosing(response):
                await response.aread()
        return response


type AnySender = Sender | AsyncSender
