"""The exception tree. The package exports every class of this module.

A subclass of a status's class is selected by the error code that its name spells in CamelCase.
Every constructor argument after `message` is an optional keyword, which makes the errors picklable.
"""

from collections.abc import Mapping

from gateway_client.wire.errors import ErrorDetail


class GatewayError(Exception):
    """The base of every error that a request raises. `code` is the server's error code, if it sent one."""

    idempotency_key: str | None = None
    """The request's idempotency key, if any. A purchase that is repeated with it is made at most once."""

    def __init__(self, message: str, *, detail: ErrorDetail | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail or ErrorDetail(message=message)
        self.code = self.detail.code


class StatusError(GatewayError):
    """The response has an error status. `headers` has lower-case names."""

    def __init__(
        self,
        message: str,
        *,
        detail: ErrorDetail | None = None,
        status_code: int = 0,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
    ) -> None:
        super().__init__(message, detail=detail)
        self.status_code = status_code
        self.headers = dict(headers or {})
        self.body = body


class InvalidRequestError(StatusError):
    """The request is malformed, too large, or has an invalid value."""


class AuthenticationError(StatusError):
    """The API key is missing or unknown."""


class PermissionDeniedError(StatusError):
    """The principal is authenticated, but lacks the permission."""


class NotFoundError(StatusError):
    """The path, model or resource does not exist."""


class ConflictError(StatusError):
    """The change conflicts with the current state, or the resource changed since it was read."""


class RateLimitError(StatusError):
    """A limit denied the request, and a retry would not succeed or would exceed the retry policy."""

    @property
    def retry_after(self) -> float | None:
        """The server's retry delay in seconds, if it sent one."""
        return self.detail.retry_after

    @property
    def level(self) -> str | None:
        """The level of the exceeded limit, such as `service`, `user`, `group` or `endpoint`."""
        return self.detail.level

    @property
    def dimension(self) -> str | None:
        """The dimension of the exceeded limit: `requests`, `tokens` or `spend`."""
        return self.detail.dimension

    @property
    def limit(self) -> float | None:
        """The value of the exceeded limit."""
        return self.detail.limit

    @property
    def used(self) -> float | None:
        """The usage counted against `limit`."""
        return self.detail.used


class BudgetExceededError(RateLimitError):
    """An endpoint's or a workspace's budget is exhausted. `limit` and `used` are currency amounts."""


class ServerError(StatusError):
    """The gateway or its upstream endpoint failed."""


class TransportError(GatewayError):
    """The connection failed before a complete response arrived."""


class UnreachableError(TransportError):
    """No connection was established, so the server did not receive the request."""


class ReplyTimeoutError(TransportError):
    """A read or write timed out. The server may have processed the request."""


class StreamError(GatewayError):
    """A stream reported an error or was truncated. The stream's `text` keeps the text received."""


class InvalidReplyError(GatewayError):
    """The response body cannot be decoded as the method's return type."""


class NameTakenError(ConflictError):
    """An endpoint or a service with that name already exists."""


class EndpointExistsError(ConflictError):
    """The workspace already has a reserved endpoint for this model. Add a reservation to it."""


class EndpointInUseError(ConflictError):
    """The endpoint has an active or scheduled reservation, or a route references it."""


class CapacityTypeFixedError(ConflictError):
    """An endpoint's capacity type is immutable."""


class SoldOutError(ConflictError):
    """The model's reservations would exceed its `max_units` at some time during the term."""


class PriceChangedError(ConflictError):
    """The `unit_price` in the request differs from the term's current price."""


class ReservationFinalError(ConflictError):
    """A reservation cannot be cancelled or edited."""


class AlreadyRenewedError(ConflictError):
    """The reservation already has a successor. Renew the successor."""


class TooLateToRenewError(ConflictError):
    """The reservation has expired. Create a new one."""


class OwnedByFileError(ConflictError):
    """The config file declares this resource, so only an edit to the file changes it."""


class TooManyLimitsError(ConflictError):
    """The service has reached its `max_limits` or `max_group_limits`."""


class VersionMismatchError(ConflictError):
    """The service has changed since `version` was read. Read it again."""


class InvalidUnitsError(InvalidRequestError):
    """`units` is below the model's `min_units`, or does not match its `unit_step`."""


class UnknownTermError(InvalidRequestError):
    """The model has no term of `term_months`."""


class UnknownModelError(InvalidRequestError):
    """No reservable model has that name."""


class UnknownWorkspaceError(InvalidRequestError):
    """The workspace does not exist."""


class StartInPastError(InvalidRequestError):
    """`starts_at` is in the past."""


class IdempotencyKeyReusedError(InvalidRequestError):
    """The idempotency key was already used for a different request."""


class LedgerUnavailableError(ServerError):
    """The gateway cannot reach its database. Model requests are still served."""
