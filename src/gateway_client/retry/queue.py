"""The queues in which rate-limited requests wait, shared by the threads or tasks of one client.

Only the request at the head of a queue follows the estimator. The others sleep until they are woken.
"""

import bisect
import itertools
import math
import re
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

import msgspec
from httpx import Request

from gateway_client.retry.estimator import Attempt, RateEstimator
from gateway_client.retry.headers import RateLimitWindow
from gateway_client.retry.policy import Pacer, RetryPolicy

# Bounds in seconds on how long an idle queue keeps its estimates.
_MIN_IDLE_TTL, _MAX_IDLE_TTL = 5.0, 120.0
_EVICTION_INTERVAL = 1.0
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

_positions = itertools.count()
_get_position = attrgetter("position")


@dataclass(slots=True, eq=False)
class QueueEntry:
    """One request's retry state. `deadline_start` advances whenever its queue makes progress."""

    deadline_start: float
    attempt_count: int = 0
    position: int = field(default_factory=_positions.__next__)
    wake: Callable[[], None] | None = None

    def move_to_back(self) -> None:
        """Take a position after all other entries. The entry must not be in a queue."""
        self.position = next(_positions)


class RetryQueue:
    """The requests that are subject to one limit, in FIFO order."""

    def __init__(self, policy: RetryPolicy, pacer: Pacer | None, now: float) -> None:
        self._deadline = policy.deadline
        self._pacer = pacer
        self._estimator = RateEstimator(policy)
        self._lock = threading.Lock()
        self._entries: list[QueueEntry] = []
        self._in_flight: set[Attempt] = set()
        self._last_progress_at = -math.inf
        self._max_denial_latency = 0.0
        self._last_delayed_at = now

    def add_entry(self, entry: QueueEntry) -> None:
        """Insert `entry` at its position. `remove_entry` must always follow."""
        with self._lock:
            bisect.insort(self._entries, entry, key=_get_position)

    def remove_entry(self, entry: QueueEntry) -> None:
        with self._lock:
            index = bisect.bisect_left(self._entries, entry.position, key=_get_position)
            del self._entries[index]
            if index == 0:
                self._wake_head()

    def poll_entry(self, entry: QueueEntry, now: float) -> Attempt | float | None:
        """Return an attempt if `entry` may be sent, the seconds to sleep, or None if it should stop retrying.

        An entry with no previous attempt has no response to return, so it is sent instead of stopped.
        """
        with self._lock:
            expires_at = self._update_deadline(entry, now)
            if self._entries[0] is not entry:
                if not entry.attempt_count:
                    return math.inf
                return expires_at - now if now < expires_at else None
            if self._estimator.resume_at <= expires_at:
                # Only a pause by the server stops a request. An estimated delay is cut off at the deadline.
                delay = min(self._estimator.compute_delay(now), expires_at - now)
            elif (confirmed_at := max(map(self._get_confirmation_time, self._in_flight), default=now)) > now:
                # An attempt in flight may yet count as progress, which would extend the deadline.
                return confirmed_at - now
            elif entry.attempt_count:
                return None
            else:
                delay = 0
            if delay <= 0 and self._pacer:
                delay = self._pacer.try_acquire()
                if delay and entry.attempt_count and now + delay > expires_at:
                    return None
            if delay > 0:
                self._last_delayed_at = now
                return delay
            attempt = self._estimator.begin_attempt(now)
            self._in_flight.add(attempt)
            return attempt

    def record_outcome(
        self, attempt: Attempt, now: float, windows: Mapping[str, RateLimitWindow], is_served: bool
    ) -> None:
        """End `attempt` without pausing the queue."""
        with self._lock:
            self._in_flight.discard(attempt)
            self._estimator.record_outcome(attempt, windows)
            if is_served:
                self._last_progress_at = now
            self._wake_head()

    def record_denial(
        self, attempt: Attempt, now: float, retry_after: float | None, windows: Mapping[str, RateLimitWindow]
    ) -> None:
        """End `attempt` with a 429, and pause for `retry_after` seconds, or for a backoff if that is None."""
        with self._lock:
            self._in_flight.discard(attempt)
            self._max_denial_latency = max(self._max_denial_latency, now - attempt.sent_at)
            self._last_delayed_at = now
            self._estimator.record_denial(attempt, now, retry_after, windows)
            self._wake_head()

    def is_stale(self, now: float) -> bool:
        """Return whether the queue has delayed no request for so long that its estimates are outdated."""
        with self._lock:
            idle_ttl = min(max(self._estimator.window_seconds, _MIN_IDLE_TTL), _MAX_IDLE_TTL)
            return (
                not self._entries and now > max(self._last_delayed_at, self._estimator.resume_at) + idle_ttl
            )

    def _update_deadline(self, entry: QueueEntry, now: float) -> float:
        """Restart the deadline of `entry` at the queue's last progress, and return when it expires."""
        expires_at = max(entry.deadline_start, self._last_progress_at) + self._deadline
        if expires_at <= max(now, self._estimator.resume_at):
            for attempt in self._in_flight:
                if self._get_confirmation_time(attempt) <= now:
                    self._last_progress_at = max(self._last_progress_at, attempt.sent_at)
        entry.deadline_start = max(entry.deadline_start, self._last_progress_at)
        return entry.deadline_start + self._deadline

    def _get_confirmation_time(self, attempt: Attempt) -> float:
        """Return when `attempt` has been in flight for too long to be a 429, and so counts as progress."""
        return attempt.sent_at + max(2 * self._max_denial_latency, 1.0)

    def _wake_head(self) -> None:
        if self._entries and (wake := self._entries[0].wake):
            wake()


class _McpParams(msgspec.Struct, frozen=True):
    name: str | None = None


class _RequestTarget(msgspec.Struct, frozen=True):
    """The body fields that can select a limit: a model, or an MCP method and its tool."""

    model: str | None = None
    method: str | None = None
    params: _McpParams | None = None


def _build_queue_key(request: Request) -> Hashable:
    """Return what requests under the same limit share: origin, credential, path, and model or tool.

    A request with `x-gateway-capacity` or `x-gateway-max-wait` can be denied while others are served, so it
    must not pause them. The latter's value is ignored, or a computed one would give each request a queue.
    """
    try:
        target = msgspec.json.decode(request.content, type=_RequestTarget)
    except ValueError, RecursionError:
        target = _RequestTarget()
    url = request.url
    credential = (*map(request.headers.get, _CREDENTIAL_HEADERS), *re.findall(rb"\bkey=([^&]*)", url.query))
    restrictions = request.headers.get("x-gateway-capacity"), "x-gateway-max-wait" in request.headers
    return url.scheme, url.netloc, credential, url.path, target, restrictions


class QueueRegistry:
    """One client's queues in one process. There are none before a 429, unless the policy sets `pace`."""

    def __init__(self, policy: RetryPolicy | None) -> None:
        self.policy = policy or RetryPolicy()
        self._pacer = Pacer(self.policy.pace) if self.policy.pace else None
        self._queues: dict[Hashable, RetryQueue] = {}
        self._lock = threading.Lock()
        self._next_eviction_at = 0.0

    def find_queue(self, request: Request, now: float) -> RetryQueue | None:
        """Return the queue that `request` must pass through, if any."""
        if self._pacer:
            return self.get_or_create_queue(request, now)
        if not self._queues:
            return None
        key = _build_queue_key(request)
        with self._lock:
            self._evict_stale_queues(now)
            return self._queues.get(key)

    def get_or_create_queue(self, request: Request, now: float) -> RetryQueue:
        key = _build_queue_key(request)
        with self._lock:
            self._evict_stale_queues(now)
            if key not in self._queues:
                self._queues[key] = RetryQueue(self.policy, self._pacer, now)
            return self._queues[key]

    def _evict_stale_queues(self, now: float) -> None:
        if now >= self._next_eviction_at:
            self._next_eviction_at = now + _EVICTION_INTERVAL
            self._queues = {key: queue for key, queue in self._queues.items() if not queue.is_stale(now)}
