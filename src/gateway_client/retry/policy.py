"""The retry policy: its settings, the backoff, the client-side rate limit, and which outcomes are retryable.

tenacity and limits are imported on first use, because most programs never retry and set no `pace`.
"""

import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from httpx import Request, Response

from gateway_client._fork import block_forks

if TYPE_CHECKING:
    from limits import RateLimitItem
    from tenacity import RetryCallState

# The jitter on a `retry-after` delay starts at this fraction of it.
JITTER_RATIO = 0.01
_MAX_JITTER_SECONDS = 1.0
# A server counts a request from its arrival, and the gateway keeps it for up to one slot longer. Without
# this fraction of the period as a margin, a `pace` equal to the server's limit would resume too early.
_PACE_MARGIN_RATIO = 1 / 60

_IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"})
_TRANSIENT_STATUSES = frozenset({408, 500, 502, 503, 504, 529})
# httpx and httpx2 define separate classes with the same names, so exceptions are matched by name.
_CONNECT_ERROR_NAMES = frozenset({"ConnectError", "ConnectTimeout", "PoolTimeout"})
_NETWORK_ERROR_NAMES = frozenset({"TimeoutException", "NetworkError", "RemoteProtocolError"})


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryPolicy:
    """How long a request is retried, and the delays between its attempts. Times are in seconds.

    Args:
        deadline: Stop retrying after this long. It elapses only while the request's queue makes no progress.
        max_attempts: Stop after this many attempts. 1 disables retries and the queue.
        initial_backoff: The maximum first delay when the server sends no `retry-after`. It doubles each time.
        max_backoff: The cap on that delay.
        pace: A client-side rate limit in the `limits` library's notation, such as "60/minute".
    """

    deadline: float = 120.0
    max_attempts: int | None = None
    initial_backoff: float = 0.5
    max_backoff: float = 8.0
    pace: str | None = None

    def __post_init__(self) -> None:
        if not self.deadline >= 0:
            raise ValueError(f"deadline must be 0 or more seconds, not {self.deadline!r}.")
        if self.max_attempts is not None and self.max_attempts < 1:
            raise ValueError(f"max_attempts must be 1 or more, or None, not {self.max_attempts!r}.")
        for name in ("initial_backoff", "max_backoff"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be more than 0 seconds, not {getattr(self, name)!r}.")
        if self.pace is not None:
            _parse_pace(self.pace)


class Backoff:
    """The delays for one series of consecutive failures.

    The queue and the retry loop do the sleeping, so tenacity only counts the attempts and computes delays.
    """

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._state: RetryCallState | None = None

    def record_failure(self) -> None:
        if self._state:
            self._state.prepare_for_next_attempt()
        else:
            with block_forks():
                import tenacity
            self._state = next(iter(tenacity.Retrying())).retry_state

    def compute_delay(self, retry_after: float | None = None) -> float:
        """Return the delay after the last failure: `retry_after` plus jitter, or an exponential backoff."""
        import tenacity

        assert self._state, "record_failure() must be called first"
        if retry_after is None:
            # Half of the delay is fixed and half is random, so it is never close to zero.
            initial, maximum = self._policy.initial_backoff / 2, self._policy.max_backoff / 2
            fixed_wait = tenacity.wait_exponential(initial, max=maximum)
            return (fixed_wait + tenacity.wait_random_exponential(initial, max=maximum))(self._state)
        # The minimum jitter doubles, so that a server that keeps sending 1 ms is not retried in a tight loop.
        min_jitter = min(retry_after * JITTER_RATIO, _MAX_JITTER_SECONDS)
        jitter = tenacity.wait_exponential(0.002, min=min_jitter, max=_MAX_JITTER_SECONDS)(self._state)
        return tenacity.wait_random(retry_after, retry_after + jitter)(self._state)


class Pacer:
    """The client-side rate limiter: one moving window per rate in `pace`, over all of a client's attempts."""

    def __init__(self, pace: str) -> None:
        from limits.storage import MemoryStorage
        from limits.strategies import MovingWindowRateLimiter

        self._rates = set(_parse_pace(pace))
        self._limiter = MovingWindowRateLimiter(MemoryStorage())
        self._lock = threading.Lock()
        self._available_at = 0.0

    def try_acquire(self) -> float:
        """Count one attempt and return 0, or count nothing and return the seconds until one is allowed."""
        with self._lock:
            for rate in self._rates:
                if not self._limiter.test(rate):
                    reset_at = self._limiter.get_window_stats(rate).reset_time
                    margin = rate.get_expiry() * _PACE_MARGIN_RATIO
                    self._available_at = max(self._available_at, reset_at + margin)
            if (delay := self._available_at - time.time()) > 0:
                return delay
            for rate in self._rates:
                self._limiter.hit(rate)
            return 0


def _parse_pace(pace: str) -> list[RateLimitItem]:
    """Parse rates such as "5/second; 60/minute", or raise `ValueError`."""
    with block_forks():
        from limits import parse_many

    message = f"pace must be a rate above zero such as '60/minute', not {pace!r}."
    try:
        rates = parse_many(pace)
    except ValueError:
        raise ValueError(message) from None
    if any(rate.amount < 1 for rate in rates):
        raise ValueError(message)
    return rates


def is_connect_error(error: BaseException) -> bool:
    """Return whether `error` occurred before any byte of the request was sent."""
    return _matches_class_name(error, _CONNECT_ERROR_NAMES)


def is_retryable(request: Request, outcome: Response | Exception) -> bool:
    """Return whether another attempt could succeed, and cannot repeat a side effect of `request`."""
    is_idempotent = request.method in _IDEMPOTENT_METHODS or bool(request.headers.get("idempotency-key"))
    if not isinstance(outcome, Exception):
        if outcome.headers.get("x-should-retry", "").lower() == "false":
            return False
        return outcome.status_code == 429 or (outcome.status_code in _TRANSIENT_STATUSES and is_idempotent)
    if is_connect_error(outcome):
        # An untrusted certificate is not a transient failure.
        return "CERTIFICATE_VERIFY_FAILED" not in str(outcome)
    return is_idempotent and _matches_class_name(outcome, _NETWORK_ERROR_NAMES)


def _matches_class_name(error: BaseException, names: frozenset[str]) -> bool:
    return any(error_class.__name__ in names for error_class in type(error).__mro__)
