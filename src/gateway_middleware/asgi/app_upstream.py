"""The wrapped app as an upstream."""

from collections.abc import Awaitable
from typing import Protocol
from urllib.parse import quote

from msgspec import Struct
from starlette.types import ASGIApp, Scope

from gateway_middleware.formats.compression import filter_accept_encoding
from gateway_middleware.formats.request import may_contain_model_key, rewrite_body
from gateway_middleware.proxy.attempt import Attempt
from gateway_middleware.routing.request import RequestContext

_COMMON_ACCEPT_ENCODINGS = frozenset({None, b"gzip, deflate", b"gzip", b"identity"})
"""Values of `Accept-Encoding` that `filter_accept_encoding` would not change."""


class _AppWrapper(Protocol):
    app: ASGIApp


class AppUpstream(Struct):
    """Serves the endpoints that have no `url`, by the app that `_wrapper` has at the time."""

    _wrapper: _AppWrapper

    def send_request(self, attempt: Attempt) -> Awaitable[None]:
        """Call the app with the request of `attempt`, rewritten for its endpoint."""
        scope, request, model = attempt.scope, attempt.lease.request, attempt.lease.endpoint.config.model
        encoding = request.headers.get(b"accept-encoding")
        if encoding not in _COMMON_ACCEPT_ENCODINGS or len(request.headers) != len(request.raw_headers):
            # A response in an encoding that cannot be metered would bypass the token limits.
            _set_header(scope, b"accept-encoding", filter_accept_encoding(encoding or b""))
        if (
            model
            or attempt.ask_usage
            or (request.match.is_selected_by_model and _may_name_another_model(request))
        ):
            attempt.unread_body = _rewrite_request(scope, request, model, attempt.ask_usage)
        return self._wrapper.app(scope, attempt.receive, attempt.send)


def _rewrite_request(scope: Scope, request: RequestContext, model: str | None, ask_usage: bool) -> bytes:
    """Update `scope` for an endpoint with this `model`, and return the matching body."""
    operation = request.match.operation
    changes = {"model": model} if model else {}
    if operation and operation.model:
        if model:
            # A deployment may be named `chat`, so its name is searched for only before the suffix.
            path, suffix = scope["path"], operation.path_suffix
            end = path.rfind(suffix.removesuffix("/completions") or suffix) + 1
            before, _, after = path[:end].rpartition(f"/{operation.model}{suffix[0]}")
            scope["path"] = f"{before}/{model}{suffix[0]}{after}{path[end:]}"
            scope["raw_path"] = quote(scope["path"], safe="/:").encode()
        # The path's model takes precedence, and the body need not have one.
        changes = {"model": model or operation.model} if _may_name_another_model(request) else {}
    if not request.info.is_parsed:
        return request.body
    body = rewrite_body(request.body, changes, ask_usage=ask_usage)
    _set_header(scope, b"content-length", b"%d" % len(body))
    return body


def _may_name_another_model(request: RequestContext) -> bool:
    operation = request.match.operation
    if operation and operation.model:
        return operation.format.has_model_in_body and may_contain_model_key(request.body, 0)
    return may_contain_model_key(request.body, 0 if request.info.model is None else 1)


def _set_header(scope: Scope, name: bytes, value: bytes) -> None:
    scope["headers"] = [*(header for header in scope["headers"] if header[0] != name), (name, value)]
