"""The `x-ratelimit-*` response headers, which describe the tightest limit in each dimension."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil

import msgspec

from gateway_middleware.errors import RawHeaders
from gateway_middleware.limiter.counters import Counter, CounterStatus, Grant

_HEADER_NAMES = {
    dimension: tuple(f"x-ratelimit-{field}-{dimension}".encode() for field in ("limit", "remaining", "reset"))
    for dimension in ("requests", "tokens")
}
_NO_COUNTER = Counter("", 0, 0, 0, 0, "service", "")
_encode_int = msgspec.json.encode  # under a third of the time of `b"%d" %`

RATE_LIMIT_HEADERS = frozenset(name for names in _HEADER_NAMES.values() for name in names)


def build_grant_headers(grant: Grant, endpoint_header: tuple[bytes, bytes]) -> RawHeaders:
    """Return the headers of an admitted request. The remaining amounts exclude its own hold."""
    requests, tokens = grant.request_counter or _NO_COUNTER, grant.amount_counter or _NO_COUNTER
    static = _build_static_headers(
        requests.request_limit, requests.period, tokens.amount_limit, tokens.period
    )
    headers = [endpoint_header, *static]
    if requests is not _NO_COUNTER:
        headers.append((b"x-ratelimit-remaining-requests", _encode_int(grant.remaining_requests)))
    if tokens is not _NO_COUNTER:
        headers.append((b"x-ratelimit-remaining-tokens", _encode_int(grant.remaining_amount)))
    return headers


def build_denial_headers(statuses: Sequence[CounterStatus], now: float) -> RawHeaders:
    """Return the headers of a denied request. The tightest limit is the one that has capacity last."""
    tightest: dict[str, CounterStatus] = {}
    for status in statuses:
        other = tightest.setdefault(status.dimension, status)
        if (status.ready_at, status.used - status.limit) > (other.ready_at, other.used - other.limit):
            tightest[status.dimension] = status
    headers: RawHeaders = []
    for dimension, status in tightest.items():
        limit_name, remaining_name, reset_name = _HEADER_NAMES[dimension]
        headers += (
            (limit_name, b"%d" % status.limit),
            (remaining_name, b"%d" % max(status.limit - status.used, 0)),
            (reset_name, _format_reset(status.empty_at - now)),
        )
    return headers


def build_retry_after_headers(milliseconds: int) -> RawHeaders:
    """Return `retry-after` and `retry-after-ms` for a delay."""
    return [(b"retry-after", b"%d" % -(-milliseconds // 1000)), (b"retry-after-ms", b"%d" % milliseconds)]


@lru_cache(maxsize=4096)
def _build_static_headers(
    request_limit: int, request_period: int, token_limit: int, token_period: int
) -> RawHeaders:
    headers: RawHeaders = []
    limits = ("requests", request_limit, request_period), ("tokens", token_limit, token_period)
    for dimension, limit, period in limits:
        if period:  # a window that has just been incremented is empty again one whole period from now
            limit_name, _, reset_name = _HEADER_NAMES[dimension]
            headers += (limit_name, b"%d" % limit), (reset_name, _format_reset(period))
    return headers


def _format_reset(seconds: float) -> bytes:
    """Format a duration as OpenAI does: `250ms`, `12.5s`, `6m0s`, `1h0m0s`."""
    milliseconds = ceil(seconds * 1000 - 0.001)
    if milliseconds < 1000:
        return b"%dms" % milliseconds if milliseconds > 0 else b"0s"
    if milliseconds < 60_000:
        return b"%gs" % (milliseconds / 1000)
    minutes, milliseconds = divmod(milliseconds, 60_000)
    if minutes < 60:
        return b"%dm%gs" % (minutes, milliseconds / 1000)
    return b"%dh%dm%gs" % (*divmod(minutes, 60), milliseconds / 1000)
