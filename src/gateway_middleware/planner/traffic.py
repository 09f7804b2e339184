"""The planner's inputs: a trace, or per-minute totals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

MINUTE = 60

type ProgressCallback = Callable[[float], None]
"""Receives the completed fraction of the work, from 0 to 1."""


class Trace(Struct, frozen=True):
    """Requests as columns of equal length, sorted by time. `cached` is part of `input`."""

    time: Sequence[float]
    """Arrival times, in seconds from any origin."""
    input: Sequence[int]
    cached: Sequence[int]
    output: Sequence[int]


class MinuteTotals(NamedTuple):
    """The totals of one minute's requests. `cached` is part of `input`."""

    requests: int
    input: int
    cached: int
    output: int


class Tokens(NamedTuple):
    """Token counts, in the order of the parameters of `Weights.compute_weighted_sum`."""

    input: float
    cached: float
    output: float
