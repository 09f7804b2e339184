"""The layout of a request log: the user's options, and the detection of its time and token columns."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct

TimeUnit = Literal["s", "ms", "us", "ns", "minutes", "days"]

_UNIT_SUFFIXES: dict[TimeUnit, str] = {
    "s": "s sec secs seconds",
    "ms": "ms millis milliseconds",
    "us": "us micros microseconds",
    "ns": "ns nanos nanoseconds",
    "minutes": "min minutes",
}
_UNIT_BY_SUFFIX = {suffix: unit for unit, suffixes in _UNIT_SUFFIXES.items() for suffix in suffixes.split()}
_TIME_STEMS = (
    "timestamp datetime ts createdat created starttime startedat requesttimestamp eventtime "
    "arrivaltime arrivedat arrival timegenerated unixtime epoch"
)


def _expand_time_names(stems: str) -> set[str]:
    return {stem + suffix for stem in stems.split() for suffix in ("", "utc", *_UNIT_BY_SUFFIX)}


def _expand_token_names(stems: str) -> set[str]:
    patterns = ("{}tokens", "{}token", "{}tokencount", "{}length", "{}len", "num{}tokens", "tokens{}")
    return {pattern.format(stem) for stem in stems.split() for pattern in patterns}


# For each role, the preferred column names and then the fallback names.
_NAMES_BY_ROLE = {
    # In a web server's log, `request_time` is the request's duration.
    "time": (
        _expand_time_names(_TIME_STEMS),
        _expand_time_names("time t start offset requesttime") | {"date"},
    ),
    "input": (_expand_token_names("input prompt context request prefill in"), {"input"}),
    "cached": (
        _expand_token_names(
            "cached cachedinput inputcached cachedprompt cachedcontent cacheread cachereadinput"
        ),
        _expand_token_names("cachehit promptcachehit") | {"cached"},
    ),
    "output": (_expand_token_names("output completion generated response decode candidates out"), {"output"}),
}
_AGGREGATE_NAMES = {"requests", "requestcount", "numrequests", "nummodelrequests"}
_MOONCAKE_NAMES = {"timestamp", "inputlength", "outputlength", "hashids"}
# Anthropic's input excludes cache reads and writes, and Gemini's counts exclude tool use and thoughts.
_EXTRA_NAMES = {
    "inputtokens": ("cachereadinputtokens", "cachecreationinputtokens"),
    "prompttokencount": ("tooluseprompttokencount",),
    "candidatestokencount": ("thoughtstokencount",),
}


class TraceError(ValueError):
    """A trace is invalid or ambiguous. The message names the line, the cause and the fix."""

    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(f"line {line}: {message}" if line else message)


class Layout(Struct, frozen=True, kw_only=True):
    """The parsing options of `gateway plan`, by name."""

    time_column: str | None = None
    input_column: str | None = None
    cached_column: str | None = None
    output_column: str | None = None
    time_unit: TimeUnit | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    time_format: str | None = None
    thousands: str | None = None
    blank_as_zero: bool = False
    encoding: str = "utf-8-sig"

    def find_indexes(self, names: Sequence[str], role: str) -> list[int]:
        """Return the indexes of the `names` that best match the column for `role`."""
        requested_name = getattr(self, f"{role}_column")
        if requested_name in names:
            return [index for index, name in enumerate(names) if name == requested_name]
        for aliases in [{_normalize_name(requested_name)[0]}] if requested_name else _NAMES_BY_ROLE[role]:
            indexes = [index for index, name in enumerate(names) if aliases & {*_normalize_name(name)}]
            if indexes:
                return indexes
        return []

    def count_required_roles(self, names: Sequence[str]) -> int:
        """Return how many of the time, input and output columns are among `names`. A header has all three."""
        return sum(bool(self.find_indexes(names, role)) for role in ("time", "input", "output"))


class UnitInference(NamedTuple):
    """The unit of numeric times, and the reason for it as a clause of a sentence."""

    unit: TimeUnit
    reason: str


class Columns(Struct, frozen=True):
    """The indexes of the columns in a row."""

    names: Sequence[str]
    time: int
    input: int | None
    output: int | None
    cached: int | None
    date: int | None
    """Set if the date is separate from the time of day."""
    extra_input: tuple[int, ...]
    """Input tokens that the `input` column excludes."""
    extra_output: tuple[int, ...]
    time_unit: UnitInference | None
    """Set if the column names imply a unit."""


def find_columns(
    names: Sequence[str], layout: Layout, line: int, optional_roles: Sequence[str] = ()
) -> Columns:
    """Return the columns among the `names` on `line`. Raise `TraceError` if one is missing or ambiguous."""
    index_by_role: dict[str, int] = {}
    leaf_names = [_normalize_name(name)[1] for name in names]
    date_index = None
    for role in _NAMES_BY_ROLE:
        indexes, requested_name = layout.find_indexes(names, role), getattr(layout, f"{role}_column")
        if sorted(leaf_names[index].removesuffix("utc") for index in indexes) == ["date", "time"]:
            date_index = leaf_names.index("date")
            indexes.remove(date_index)
        if len(indexes) > 1:
            matches = " and ".join(repr(names[index]) for index in indexes)
            raise TraceError(line, f"{matches} could each be the {role}. Choose with --{role}-column.")
        if indexes:
            index_by_role[role] = indexes[0]
        elif role not in ("cached", *optional_roles):
            missing = f"no column {requested_name!r}" if requested_name else f"no {role} column"
            available = ", ".join(repr(name[:40]) for name in names[:30])
            raise TraceError(line, f"there is {missing} among {available}. Name it with --{role}-column.")
    for name in names:
        if _normalize_name(name)[0] in _AGGREGATE_NAMES:
            raise TraceError(line, f"{name!r} suggests that each row is a total. Export one row per request.")

    def find_extra_indexes(role: str) -> tuple[int, ...]:
        extra_names = _EXTRA_NAMES.get(leaf_names[index_by_role[role]], ()) if role in index_by_role else ()
        return tuple(index for index, name in enumerate(leaf_names) if name in extra_names)

    time_index = index_by_role["time"]
    time_unit = _infer_unit_from_name(names[time_index])
    if leaf_names[time_index] == "timestamp" and _MOONCAKE_NAMES.issubset(leaf_names):
        time_unit = UnitInference("ms", "as in Mooncake's format, which has these columns")
    return Columns(
        names=names,
        time=time_index,
        input=index_by_role.get("input"),
        output=index_by_role.get("output"),
        cached=index_by_role.get("cached"),
        date=date_index,
        extra_input=find_extra_indexes("input"),
        extra_output=find_extra_indexes("output"),
        time_unit=time_unit,
    )


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> tuple[str, str]:
    """Return a dotted `name` and its last component, both without case or punctuation."""
    full_name, leaf_name = (re.sub(r"[\W_]", "", text.casefold()) for text in (name, name.rpartition(".")[2]))
    return full_name, leaf_name


def _infer_unit_from_name(name: str) -> UnitInference | None:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    unit = _UNIT_BY_SUFFIX.get(words[-1].lower()) if words else None
    return UnitInference(unit, "according to the column name") if unit else None
