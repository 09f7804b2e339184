"""The queues of requests that wait for capacity on a primary, and fairness among their principals.

Principals are served round robin: critical ones first, and then the least recently served. That order
outlives an empty queue. Otherwise a principal that bursts would be first in every new queue.

Round robin divides only the capacity that is released during a wait. A burst on an idle endpoint consumes a
minute's capacity in seconds, and that is released at the same moment each minute, beyond a short wait's
reach. So what a principal below its fair share recently missed is withheld from those above it.
"""

import asyncio
from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Hashable
from itertools import chain, count, islice
from math import exp, inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec import Struct, field

_WINDOW_SECONDS = 60
_FAIR_SHARE_HISTORY_SECONDS = 180
_MAX_WITHHELD_FRACTION = 0.25
"""Bounds the capacity that stays idle for principals that never return."""


class QueueKey(NamedTuple):
    """Identifies the queue for a set of endpoints on one event loop."""

    loop: asyncio.AbstractEventLoop
    endpoints: frozenset[str]


class Backlog(NamedTuple):
    """The total size of some queued requests."""

    requests: int = 0
    tokens: int = 0


LastServed = tuple[float, int]
"""When a principal was last served, and a sequence number that breaks ties."""


class QueueEntry(Struct, eq=False):
    """One queued request."""

    client: Hashable
    is_critical: bool
    tokens: int
    """Its hold on the primary."""
    last_served: LastServed
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)
    is_queued: bool = False


class _ClientQueue(Struct, eq=False):
    """One principal's entries, the oldest first."""

    is_critical: bool
    last_served: LastServed
    entries: deque[QueueEntry] = field(default_factory=deque)

    def get_rank(self) -> tuple[bool, LastServed]:
        return not self.is_critical, self.last_served

    def get_eviction_rank(self, added: int = 0) -> tuple[bool, int, tuple[bool, LastServed]]:
        return not self.is_critical, len(self.entries) + added, self.get_rank()


class FairQueue:
    """The requests that wait for the same endpoints, in one subqueue per principal."""

    def __init__(self) -> None:
        self._by_client: dict[tuple[Hashable, bool], _ClientQueue] = {}
        self._order: list[_ClientQueue] = []
        self.length = 0

    @property
    def head(self) -> QueueEntry | None:
        """The entry to serve next."""
        return self._order[0].entries[0] if self._order else None

    def get_rank(self, entry: QueueEntry) -> tuple[bool, LastServed]:
        """Return the priority of `entry`. The lowest is served first."""
        return self._get_client_queue(entry).get_rank()

    def measure_backlog(self, entry: QueueEntry) -> Backlog:
        """Return what would be served before `entry` if it were enqueued now."""
        client_queue = self._get_client_queue(entry)
        ahead: list[QueueEntry] = []
        for other in self._order:
            if other.is_critical == client_queue.is_critical:
                entry_count = len(client_queue.entries) + (other.last_served < client_queue.last_served)
                ahead += islice(other.entries, entry_count)
            elif other.is_critical:
                ahead += other.entries
        return Backlog(len(ahead), sum(other.tokens for other in ahead))

    def list_priority_entries(self, is_critical: bool) -> list[QueueEntry]:
        """Return the entries that take priority over a request that is not queued."""
        return [entry for queue in self._order if queue.is_critical >= is_critical for entry in queue.entries]

    def enqueue(self, entry: QueueEntry, max_length: int) -> bool:
        """Add `entry`. A full queue evicts the entry with the lowest priority, which may be this one."""
        client_queue = self._get_client_queue(entry)
        if self.length >= max_length:
            longest = max(self._order, key=_ClientQueue.get_eviction_rank)
            if longest.get_eviction_rank() <= client_queue.get_eviction_rank(added=1):
                return False
            self.remove(longest.entries[-1])
        if not client_queue.entries:
            self._by_client[entry.client, entry.is_critical] = client_queue
            insort(self._order, client_queue, key=_ClientQueue.get_rank)
        client_queue.entries.append(entry)
        entry.is_queued = True
        self.length += 1
        return True

    def remove(self, entry: QueueEntry) -> None:
        """Remove `entry` if it is still queued, and wake the head."""
        if not entry.is_queued:
            return
        client_queue = self._get_client_queue(entry)
        client_queue.entries.remove(entry)
        if not client_queue.entries:
            del self._by_client[entry.client, entry.is_critical]
            self._order.remove(client_queue)
        entry.is_queued = False
        entry.wakeup.set()
        self.length -= 1
        self._wake_head()

    def move_to_back(self, served: QueueEntry, last_served: LastServed) -> None:
        """Move the other entries of the principal that was `served` behind everyone else's."""
        if client_queue := self._by_client.get((served.client, served.is_critical)):
            self._order.remove(client_queue)
            client_queue.last_served = last_served
            insort(self._order, client_queue, key=_ClientQueue.get_rank)
            self._wake_head()

    def _get_client_queue(self, entry: QueueEntry) -> _ClientQueue:
        client_queue = self._by_client.get((entry.client, entry.is_critical))
        return client_queue or _ClientQueue(entry.is_critical, entry.last_served)

    def _wake_head(self) -> None:
        if head := self.head:
            head.wakeup.set()


class QueueRegistry(dict[QueueKey, FairQueue]):
    """A worker's non-empty queues, and when each principal was last served."""

    def __init__(self) -> None:
        super().__init__()
        self._last_served: dict[Hashable, LastServed] = {}
        self._previous_last_served: dict[Hashable, LastServed] = {}
        self._rotate_at = -inf
        self._sequence = count()
        self._trackers = WeakKeyDictionary[object, dict[tuple[str, ...], FairShareTracker]]()

    def get_tracker(self, owner: object, primaries: tuple[str, ...]) -> FairShareTracker:
        """Return the tracker for `primaries`, which lives as long as `owner`."""
        trackers = self._trackers.setdefault(owner, {})
        return trackers.get(primaries) or trackers.setdefault(primaries, FairShareTracker())

    def get_last_served(self, key: QueueKey, client: Hashable, now: float) -> LastServed:
        """Return when `client` was last served. Those not served within a window rank by arrival."""
        default = now - _WINDOW_SECONDS, next(self._sequence)
        keys = ((endpoint, client) for endpoint in key.endpoints)
        times = (self._last_served.get(key) or self._previous_last_served.get(key) for key in keys)
        return max([default, *filter(None, times)])

    def record_served(self, endpoint: str, entry: QueueEntry, now: float) -> None:
        """Record that `entry` was admitted to `endpoint`."""
        if now >= self._rotate_at:
            self._previous_last_served, self._last_served = self._last_served, {}
            self._rotate_at = now + _WINDOW_SECONDS
        last_served = self._last_served[endpoint, entry.client] = now, next(self._sequence)
        for endpoints, queue, _ in self._list_queues():
            if endpoint in endpoints:
                queue.move_to_back(entry, last_served)

    def find_contended_endpoints(self, is_critical: bool) -> set[str]:
        """Return the endpoints on which a queued request takes priority over one that is not queued."""
        contended = (names for names, _, head in self._list_queues() if head.is_critical >= is_critical)
        return set(chain.from_iterable(contended))

    def measure_backlog(self, endpoint: str, is_critical: bool) -> Backlog:
        """Return what takes priority on `endpoint`. The members of a split divide their queue."""
        requests = tokens = 0
        for endpoints, queue, _ in self._list_queues():
            if endpoint in endpoints:
                entries = queue.list_priority_entries(is_critical)
                requests += len(entries) // len(endpoints)
                tokens += sum(entry.tokens for entry in entries) // len(endpoints)
        return Backlog(requests, tokens)

    def find_preempted_endpoints(self, key: QueueKey, entry: QueueEntry) -> set[str]:
        """Return the endpoints on which the head of another queue takes priority over `entry`.

        Queues overlap where a header, a budget or another service leaves a request with part of a split.
        """
        rank = (self.get(key) or FairQueue()).get_rank(entry)
        preempted = (names for names, queue, head in self._list_queues() if queue.get_rank(head) < rank)
        return {name for names in preempted if names != key.endpoints for name in names}

    def _list_queues(self) -> list[tuple[frozenset[str], FairQueue, QueueEntry]]:
        """Return the running loop's queues, each with its endpoints and its head."""
        loop = asyncio.get_running_loop()
        queues = [(key.endpoints, queue) for key, queue in list(self.items()) if key.loop is loop]
        return [(endpoints, queue, head) for endpoints, queue in queues if (head := queue.head)]


class _ClientDemand(Struct, gc=False):
    updated_at: float
    requested: float = 0
    """The fraction of a minute's capacity that it requests, as an exponentially decaying sum."""
    missed: float = 0


class FairShareTracker:
    """What each principal recently requested from one primary, and what those below a fair share missed."""

    def __init__(self) -> None:
        self._demands: OrderedDict[Hashable, _ClientDemand] = OrderedDict()
        self._misses: deque[tuple[float, _ClientDemand, float]] = deque()
        self._total_missed = 0.0

    def record_request(self, client: Hashable, fraction: float, now: float) -> float:
        """Record a request for `fraction` of the capacity, and return the fraction to withhold from it."""
        demand = self._demands.pop(client, None) or _ClientDemand(now)
        decay = exp(min(demand.updated_at - now, 0) / _WINDOW_SECONDS)
        demand.requested = demand.requested * decay + fraction
        demand.updated_at = now
        self._demands[client] = demand
        while next(iter(self._demands.values())).updated_at < now - _FAIR_SHARE_HISTORY_SECONDS:
            self._demands.popitem(last=False)
        while self._misses and self._misses[0][0] < now - _FAIR_SHARE_HISTORY_SECONDS:
            self._release_misses(*self._misses.popleft()[1:])
        if self._is_below_fair_share(demand):
            return 0
        self._release_misses(demand, demand.missed)  # every burst starts below the fair share
        return min(self._total_missed, _MAX_WITHHELD_FRACTION) if self._misses else 0

    def record_miss(self, client: Hashable, fraction: float, now: float) -> None:
        """Record that a request for `fraction` of the capacity found none within its queue timeout."""
        demand = self._demands.get(client)
        if demand and self._is_below_fair_share(demand):
            demand.missed += fraction
            self._total_missed += fraction
            self._misses.append((now, demand, fraction))

    def _is_below_fair_share(self, demand: _ClientDemand) -> bool:
        return demand.requested * len(self._demands) <= 1

    def _release_misses(self, demand: _ClientDemand, fraction: float) -> None:
        fraction = min(fraction, demand.missed)
        demand.missed -= fraction
        self._total_missed -= fraction
