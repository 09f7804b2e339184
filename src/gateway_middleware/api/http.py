"""HTTP handling that the API and the console share: routing, default headers and the CSRF check."""

from collections.abc import Awaitable, Callable, Mapping, Sequence

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import Message, Receive, Scope, Send

from gateway_client.wire.errors import Code
from gateway_middleware.config import Config
from gateway_middleware.errors import build_api_error

MAX_BODY_BYTES = 256 * 1024

ReadBody = Callable[[Scope, Receive, int], Awaitable[bytes]]
"""Reads a request body of up to the given number of bytes."""

_DEFAULT_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

# A browser never sends these automatically, as it does a cookie, Basic credentials or a client certificate.
_EXPLICIT_IDENTITY_SOURCES = ("keys", "jwt")


class _NameConvertor(PathConvertor):
    """Matches slashes, and also line breaks, so that validation rejects those with a reason."""

    regex = "(?s:.*)"


register_url_convertor("gateway_name", _NameConvertor())


class GatewayRoute(Route):
    """A route whose `handler` takes the dispatched request and the path parameters.

    `allow` lists its methods as in an `Allow` header. GET implies HEAD.
    """

    def __init__(self, allow: str, path: str, handler: Callable[..., Awaitable[Response]]) -> None:
        super().__init__(path, handler, methods=allow.split(", "))
        self.allow = allow

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the handler's response, or raise a 405 that lists the methods of every route on the path."""
        if self.methods and scope["method"] not in self.methods:
            routes = scope["router"].routes
            allow = ", ".join(route.allow for route in routes if route.matches(scope)[0] is not Match.NONE)
            message = f"This path allows only {allow}."
            raise build_api_error(Code.METHOD_NOT_ALLOWED, message, headers=[(b"allow", allow.encode())])
        response = await self.endpoint(scope["gateway.request"], **scope["path_params"])
        await response(scope, receive, send)


class GatewayRouter(Router):
    """A router that never redirects, and raises its 404 and 405 as `GatewayError`.

    `not_found_message` may contain `{root_path}`.
    """

    def __init__(self, routes: Sequence[GatewayRoute], not_found_message: str) -> None:
        super().__init__(routes, redirect_slashes=False)
        self._not_found_message = not_found_message

    async def dispatch(self, request: object, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass `request` to the handler of `path`, independently of any router that mounts the gateway."""
        routing = {"router": self, "path": path, "root_path": "", "path_params": {}}
        state = {"gateway.request": request, "gateway.root_path": scope["root_path"]}
        await self({**scope, **routing, **state}, receive, send)

    async def not_found(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = self._not_found_message.format(root_path=scope["gateway.root_path"])
        raise build_api_error(Code.NOT_FOUND, message)


def add_default_headers(send: Send, extra_headers: Mapping[str, str] | None = None) -> Send:
    """Return a `send` that adds the default headers and `extra_headers`, unless a response sets them."""

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in {**_DEFAULT_HEADERS, **(extra_headers or {})}.items():
                headers.setdefault(name, value)
        await send(message)

    return send_with_headers


def check_origin(connection: HTTPConnection, config: Config, *, has_identify: bool) -> None:
    """Raise a 403 for a write that a browser marks as cross-origin. Other clients send no such header."""
    if connection.scope["method"] in ("GET", "HEAD"):
        return
    if not has_identify and config.identity_source in _EXPLICIT_IDENTITY_SOURCES:
        return
    headers = connection.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        is_same_origin = site in ("same-origin", "none")
    else:
        origin = headers.get("origin")
        is_same_origin = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_same_origin:
        raise build_api_error(Code.PERMISSION_DENIED, "A page on another origin may not make changes here.")
