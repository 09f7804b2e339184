"""Coverage, which is the sum of the active reservations, and an endpoint's token capacity over time."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import inf
from operator import attrgetter
from typing import Self

from msgspec import Struct

from gateway_middleware.config.schema import MAX_COUNT, Endpoint, Model
from gateway_middleware.reservations.terms import Reservation


class Coverage:
    """The total active units of `reservations`, as a step function of time. Times are Unix seconds."""

    def __init__(self, reservations: Iterable[Reservation]) -> None:
        changes: defaultdict[float, int] = defaultdict(int)
        for reservation in reservations:
            changes[reservation.starts_at.timestamp()] += reservation.units
            changes[reservation.expires_at.timestamp()] -= reservation.units
        # Where a renewal of the same size starts, the two changes cancel and there is no step.
        self._times = sorted(time for time, change in changes.items() if change)
        self._units = [0, *accumulate(changes[time] for time in self._times)]

    def get_units(self, time: float) -> int:
        """Return the units that are active at `time`."""
        return self._units[bisect_right(self._times, time)]

    def get_peak_units(self, start: float, end: float = inf) -> int:
        """Return the maximum of the active units in the interval [`start`, `end`)."""
        start_index = bisect_right(self._times, start)
        return max(self._units[start_index : max(start_index, bisect_left(self._times, end)) + 1])

    def iter_changes(self, after: float) -> Iterator[tuple[float, int]]:
        """Yield (time, new unit count) for each change later than `after`."""
        for index in range(bisect_right(self._times, after), len(self._times)):
            yield self._times[index], self._units[index + 1]


def compute_tokens_per_minute(model: Model, units: int) -> int:
    """Return the capacity of `units` of `model`, in weighted tokens per minute."""
    return min(units * model.tokens_per_unit, MAX_COUNT)


class ReservationIndex:
    """Immutable `reservations` in purchase order, with cached groupings. Compared and hashed by identity."""

    def __init__(self, reservations: Iterable[Reservation]) -> None:
        self.reservations = tuple(reservations)

    @cached_property
    def coverage(self) -> Coverage:
        return Coverage(self.reservations)

    @cached_property
    def by_model(self) -> Mapping[str, ReservationIndex]:
        return self.group_by("model")

    @cached_property
    def by_workspace(self) -> Mapping[str, ReservationIndex]:
        return self.group_by("workspace")

    def group_by(self, field: str) -> Mapping[str, ReservationIndex]:
        """Group the reservations by the value of their attribute `field`."""
        groups: defaultdict[str, list[Reservation]] = defaultdict(list)
        for reservation in self.reservations:
            groups[getattr(reservation, field)].append(reservation)
        return {value: ReservationIndex(group) for value, group in groups.items()}


EMPTY_RESERVATION_INDEX = ReservationIndex(())


def iter_purchased_after(reservations: Sequence[Reservation], revision: int | None) -> Iterator[Reservation]:
    """Iterate over the reservations after `revision`, found by binary search, or over all if it is None."""
    start_index = 0 if revision is None else bisect_right(reservations, revision, key=attrgetter("revision"))
    return map(reservations.__getitem__, range(start_index, len(reservations)))


class CapacitySchedule(Struct, frozen=True):
    """Weighted tokens per minute: `tpm` for each unit of `coverage`, or else `tpm` until `expires_at`.

    A `tpm` of None is unlimited. Times are Unix seconds.
    """

    tpm: int | None = None
    expires_at: float = inf
    coverage: Coverage | None = None

    @classmethod
    def from_endpoint(cls, endpoint: Endpoint) -> Self:
        """Return the schedule of an endpoint that the config declares."""
        return cls(endpoint.tpm, endpoint.expires_at.timestamp() if endpoint.expires_at else inf)

    @classmethod
    def from_coverage(cls, coverage: Coverage, model: Model | None) -> Self:
        """Return the schedule of a reserved endpoint. `model` is None if the config no longer has it."""
        return cls(model.tokens_per_unit if model else 0, coverage=coverage)

    def get_tpm(self, time: float) -> int | None:
        """Return the capacity at `time`."""
        if self.coverage:
            return self._convert_units(self.coverage.get_units(time))
        return self.tpm if time < self.expires_at else 0

    def list_steps(self) -> list[tuple[float, int | None]]:
        """Return each time at which the capacity changes, with its new value. Before the first it is zero."""
        if self.coverage:
            return [(time, self._convert_units(units)) for time, units in self.coverage.iter_changes(-inf)]
        return [(-inf, self.tpm), (self.expires_at, 0)] if self.expires_at < inf else [(-inf, self.tpm)]

    def find_next_drop(self, now: float) -> float | None:
        """Return when the capacity next decreases. A renewal of as many units is no decrease."""
        if self.coverage is None:
            return self.expires_at if now < self.expires_at < inf else None
        previous_units = self.coverage.get_units(now)
        for time, units in self.coverage.iter_changes(now):
            if units < previous_units:
                return time
            previous_units = units
        return None

    def _convert_units(self, units: int) -> int:
        return min(units * (self.tpm or 0), MAX_COUNT)
