"""The gateway's exceptions, and the JSON envelope in which clients receive them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from gateway_client.wire.errors import Code

RawHeaders = list[tuple[bytes, bytes]]

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
}


class ConfigError(ValueError):
    """The config is invalid. The message names the key and the fix."""


class TooManyLimitsError(ConfigError):
    """A service has more limits than its `max_limits` or `max_group_limits`."""


class LedgerUnavailableError(Exception):
    """The ledger's database is unavailable. The message is the driver's, and is only for the log."""


class ClientDisconnected(Exception):
    """The client disconnected before its request was admitted."""


class GatewayError(Exception):
    """An error response that the gateway sends in place of an endpoint's response."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        headers: Iterable[tuple[bytes, bytes]] = (),
        param: str | None = None,
        details: Mapping[str, object] | None = None,
    ) -> None:
        self.status = status
        self.code = code
        self.message = message
        self.headers = headers
        self.param = param
        self.details = details or {}

    def __str__(self) -> str:
        return self.message

    def encode(self) -> bytes:
        """Return the JSON envelope, which the openai and anthropic packages both parse as their own."""
        default_type = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "type": _ERROR_TYPES.get(self.status, default_type),
            "code": self.code,
            "param": self.param,
            "message": self.message,
            **self.details,
            "details": {"error_code": self.code},
        }
        return msgspec.json.encode({"type": "error", "error": error})


class LimitExceededError(GatewayError):
    """A limit, a budget or the endpoints' capacity denies the request."""


class StoreUnavailableError(GatewayError):
    """The counter store is unavailable, so limits cannot be checked."""

    def __init__(self) -> None:
        message = "The gateway's counter store is unavailable. Try again shortly."
        super().__init__(503, "store_unavailable", message, headers=[(b"retry-after", b"1")])


class UpstreamError(GatewayError):
    """An HTTP upstream failed, or rejected the gateway's credentials."""

    def __init__(self, message: str, status: int = 502, code: str = "upstream_error") -> None:
        super().__init__(status, code, message)


class UpstreamUnreachableError(UpstreamError):
    """No connection to an HTTP upstream could be made, so it did not receive the request."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 502, "upstream_unreachable")


class UpstreamTimeoutError(UpstreamError):
    """An HTTP upstream received the request and exceeded its `read_timeout`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, 504, "upstream_timeout")


def build_api_error(
    code: Code, message: str, param: str | None = None, headers: Iterable[tuple[bytes, bytes]] = ()
) -> GatewayError:
    """Return the management API's error for `code`. `param` names the invalid field."""
    return GatewayError(code.status, code.value, message, param=param, headers=headers)


def suggest_name(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or lists them all."""
    names = sorted(known_names)
    if matches := get_close_matches(unknown_name.lower(), names, n=1):
        return f"Did you mean {matches[0]!r}?"
    return f"Use one of: {', '.join(names)}." if names else "None is declared."
