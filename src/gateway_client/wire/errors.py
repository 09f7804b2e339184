"""The management API's error codes, and the body of an error response."""

from enum import StrEnum
from typing import Self

from msgspec import Struct


class Code(StrEnum):
    """Why a management request was rejected, with its HTTP `status`. Each rule has its own code."""

    status: int

    def __new__(cls, code: str, status: int) -> Self:
        member = str.__new__(cls, code)
        member._value_ = code
        member.status = status
        return member

    INVALID_JSON = "invalid_json", 400
    PERMISSION_DENIED = "permission_denied", 403
    NOT_FOUND = "not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405

    NAME_TAKEN = "name_taken", 409
    ENDPOINT_EXISTS = "endpoint_exists", 409  # The workspace already has an endpoint for this model.
    ENDPOINT_IN_USE = "endpoint_in_use", 409  # A reservation is active or scheduled, or a route uses it.
    CAPACITY_TYPE_FIXED = "capacity_type_fixed", 409
    SOLD_OUT = "sold_out", 409  # The model's `max_units` would be exceeded.
    PRICE_CHANGED = "price_changed", 409  # The order's `unit_price` is not the current price.
    RESERVATION_FINAL = "reservation_final", 409  # It cannot be cancelled or edited.
    ALREADY_RENEWED = "already_renewed", 409
    TOO_LATE_TO_RENEW = "too_late_to_renew", 409  # Its successor would start in the past.
    OWNED_BY_FILE = "owned_by_file", 409
    TOO_MANY_LIMITS = "too_many_limits", 409
    VERSION_MISMATCH = "version_mismatch", 412

    INVALID_VALUE = "invalid_value", 422  # Any other invalid value. `param` names the field.
    INVALID_UNITS = "invalid_units", 422
    UNKNOWN_TERM = "unknown_term", 422
    UNKNOWN_MODEL = "unknown_model", 422  # In a body. In a path it is `not_found`.
    UNKNOWN_WORKSPACE = "unknown_workspace", 422
    START_IN_PAST = "start_in_past", 422
    IDEMPOTENCY_KEY_REUSED = "idempotency_key_reused", 422

    LEDGER_UNAVAILABLE = "ledger_unavailable", 503


class ErrorDetail(Struct, frozen=True, kw_only=True):
    """An error's details. The fields from `level` on are set only when a limit denies the request.

    `limit` and `used` are integers, except for a budget, where they are currency amounts.
    """

    type: str | None = None
    code: str | None = None
    param: str | None = None
    message: str = ""
    level: str | None = None
    dimension: str | None = None
    limit: int | float | None = None
    used: int | float | None = None
    retry_after: float | None = None


class ErrorEnvelope(Struct, frozen=True, kw_only=True):
    """An error in the format that both the openai and the anthropic package parse."""

    type: str = "error"
    error: ErrorDetail
