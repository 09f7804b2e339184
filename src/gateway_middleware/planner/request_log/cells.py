"""Parsing of token counts and times whose locale is unknown, so that 1.234 may have either separator.

The whole time column may resolve what one cell leaves ambiguous, such as its unit.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from math import isfinite

from gateway_middleware.planner.request_log.layout import Layout, TimeUnit, TraceError, UnitInference
from gateway_middleware.usage import MAX_TOKENS

_BLANK_VALUES = {"", "null", "none", "nan", "na", "n/a", "#n/a", "-", "\\n"}
_GROUPED_INTEGER = re.compile(
    r"([1-9]\d{0,2}(?P<group>[,.'\u2019\s])\d{3}(?:(?P=group)\d{3})*)(?:(?!(?P=group))[.,]0+)?"
)
_UNGROUPED_NUMBER = re.compile(r"\+?\d{1,30}([.,]\d{1,30})?([eE][+-]?\d{1,2})?")
_OTHER_SEPARATOR = {".": ",", ",": "."}
_PATTERN_BY_DECIMAL_SEPARATOR = {
    decimal: re.compile(
        rf"[+-]?(?=[{decimal}]?\d)(?:\d*|[1-9]\d{{0,2}}(?P<group>[{thousands}'\u2019\s])\d{{3}}"
        rf"(?:(?P=group)\d{{3}})*)(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for decimal, thousands in _OTHER_SEPARATOR.items()
}

SECONDS_PER_UNIT: dict[TimeUnit, float] = {
    "s": 1,
    "ms": 1e-3,
    "us": 1e-6,
    "ns": 1e-9,
    "minutes": 60,
    "days": 86_400,
}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 1e9, 4.1e9
"""The years 2001 to 2099. They span less than a factor of 1,000, so the magnitude gives the unit."""
_MIN_SPAN_SECONDS = 60
_MAX_SPAN_SECONDS = 5 * 366 * 86_400
_EPOCH = datetime(1970, 1, 1)
_NUMBER, _AWARE, _NAIVE = "a number", "a date with a time zone", "a date with no time zone"

_TIMESTAMP = re.compile(
    r"(?P<date>.{6,40}?)(?:,?\s+(?:at |@ )?|[T:])(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?\s*(?P<meridiem>[AP]M)?\s*(?P<utc>Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<offset_hours>\d\d):?(?P<offset_minutes>\d\d)?)?",
    re.IGNORECASE,
)
_TIME_WITHOUT_HOUR = re.compile(r"(?:^|\s)[0-5]\d:[0-5]\d[.,]\d+$")
"""Minutes and seconds, which is all that Excel shows, and so saves, of a time with a fraction."""
_ROUNDED_UNIX_TIME = re.compile(r"[1-3](?:[.,]\d{1,8})?E\+?(?:0?9|12|15|18)", re.IGNORECASE)
"""A Unix time with too few digits to give the second."""
_PRECISION_LOSS_ADVICE = (
    "so the export lost the time. Export again without opening the file in a spreadsheet, "
    "or first give the column the format {} there."
)
_DATE_FORMATS_BY_ORDER = {
    order: [
        *("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y"),
        *("%A %B %d %Y", "%A %d %B %Y", f"{prefix} %Y", f"{prefix} %y"),
    ]
    for order, prefix in (("dmy", "%d %m"), ("mdy", "%m %d"))
}


def _quote_cell(value: object) -> str:
    """Format `value` for an error message. A long one may be a prompt in the wrong column, so omit it."""
    return repr(value) if len(repr(value)) <= 50 else "a long value"


def parse_token_count(cell: object, thousands_separator: str | None) -> int | None:
    """Return the token count in `cell`, or None if it is blank.

    Raise `ValueError` with a message that reads as a sentence after the column's name.
    """
    text = "" if cell is None else str(cell).strip()
    if text.casefold() in _BLANK_VALUES:
        return None
    if isinstance(cell, str) and (match := _GROUPED_INTEGER.fullmatch(text)):
        separator = match["group"]
        if separator not in ",." or separator == thousands_separator or text.count(",") + text.count(".") > 1:
            text = match[1].replace(separator, "")
        elif not (thousands_separator and text.endswith("000")):
            raise ValueError(_describe_ambiguity(text, separator))
    if _UNGROUPED_NUMBER.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        if number <= MAX_TOKENS and number == int(number):
            return int(number)
    raise ValueError(f"is {_quote_cell(cell)}. Expected an integer token count from 0 to {MAX_TOKENS:,}.")


class _DecimalParser:
    """Parses the numbers of a time column, and infers its decimal separator from the unambiguous ones."""

    def __init__(self, thousands_separator: str | None, prefer_decimal_point: bool) -> None:
        """With `prefer_decimal_point`, 1.234 is a fraction unless another cell contradicts that."""
        self._separators = [_OTHER_SEPARATOR[thousands_separator]] if thousands_separator else [".", ","]
        self._separator_source = "--thousands"
        self._prefer_decimal_point = prefer_decimal_point
        self._ambiguous_cells: list[tuple[int, int, str]] = []

    def parse(self, text: str, row: int, line: int) -> float:
        """Return `text` as a number, which `iter_corrections` may revise, or raise `ValueError`."""
        numbers = {
            separator: number
            for separator in self._separators
            if (number := _parse_float(text, separator)) is not None
        }
        if not numbers:
            if _parse_float(text, _OTHER_SEPARATOR[self._separators[0]]) is None:
                raise ValueError
            raise TraceError(
                line,
                f"the time is {_quote_cell(text)}, but according to {self._separator_source} the decimal "
                f"separator is {self._separators[0]!r}. Use one number format.",
            )
        if len(numbers) < len(self._separators):
            self._separators, self._separator_source = list(numbers), f"line {line}"
        elif len(set(numbers.values())) > 1:
            self._ambiguous_cells.append((row, line, text))
        return numbers[self._separators[0]]

    def iter_corrections(self) -> Iterator[tuple[int, float]]:
        """Yield `(row, number)` for each ambiguous cell. Raise `TraceError` if one is still ambiguous."""
        for row, line, text in self._ambiguous_cells:
            if len(self._separators) > 1 and not (self._prefer_decimal_point and "." in text):
                raise TraceError(line, f"the time {_describe_ambiguity(text, '.' if '.' in text else ',')}")
            yield row, self.parse(text, row, line) if len(self._separators) == 1 else float(text)


def _parse_float(text: str, decimal_separator: str) -> float | None:
    if not (match := _PATTERN_BY_DECIMAL_SEPARATOR[decimal_separator].fullmatch(text)):
        return None
    number = float(text.replace(match["group"] or " ", "").replace(decimal_separator, "."))
    return number if isfinite(number) else None


def _describe_ambiguity(text: str, separator: str) -> str:
    return (
        f"is {text!r}, where {separator!r} may separate thousands or decimals. "
        "Pass the thousands separator with --thousands."
    )


class TimeColumnParser:
    """Accumulates the cells of a time column, and converts them to seconds at the end."""

    def __init__(self, layout: Layout, prefer_decimal_point: bool) -> None:
        self._layout = layout
        self._decimal_parser = _DecimalParser(layout.thousands, prefer_decimal_point)
        self._values = array("d")
        self._kind: str | None = None
        self._first_line = 0
        self._rounded_cells: list[tuple[int, str]] = []
        # Non-ISO dates are parsed at the end, when it is known which order of day and month fits them all.
        self._line_and_rows_by_date: dict[str, tuple[int, array[int]]] = {}

    def add_cell(self, cell: object, line: int) -> None:
        text = "" if cell is None else str(cell).strip()
        if not text:
            raise TraceError(line, "the time is blank. Fix or remove the row.")
        try:
            value, kind = self._parse_cell(cell, text, line)
        except TraceError:
            raise
        except ValueError, re.error:
            raise TraceError(line, f"{_quote_cell(cell)} {self._describe_invalid_cell(text)}") from None
        if kind != self._kind:
            if self._kind:
                raise TraceError(
                    line,
                    f"{_quote_cell(cell)} is {kind}, and line {self._first_line} has {self._kind}. "
                    "Use one time format.",
                )
            self._kind, self._first_line = kind, line
        self._values.append(value)

    def compute_seconds(
        self, header_unit: UnitInference | None, lines: Sequence[int]
    ) -> tuple[Sequence[float], str]:
        """Return the times and a description of their interpretation. `lines` has each row's line number."""
        values, interpretation = self._values, "dates"
        # Some programs write a time that happens to be round with an exponent, but such times are rare.
        if len(self._rounded_cells) > max(1, len(values) // 100) and min(values) >= _MIN_UNIX_TIME:
            line, text = self._rounded_cells[0]
            advice = _PRECISION_LOSS_ADVICE.format("0")
            raise TraceError(line, f"{text!r} is rounded to a few digits, {advice}")
        for row, number in self._decimal_parser.iter_corrections():
            values[row] = number
        first, last = min(values), max(values)
        if self._kind == _NUMBER:
            unit, reason = self._infer_unit(first, last, header_unit, lines)
            interpretation = f"{_UNIT_NAMES.get(unit, unit)}, {reason}"
            scale = SECONDS_PER_UNIT[unit]
            values = array("d", ((value - first) * scale for value in values))
        elif self._line_and_rows_by_date:
            self._apply_dates()
        first, last = min(values), max(values)
        if last - first > _MAX_SPAN_SECONDS:
            raise TraceError(
                lines[values.index(first)],
                f"its time is over five years before that on line {lines[values.index(last)]}, "
                f"with times parsed as {interpretation}. Fix the incorrect one.",
            )
        return values, interpretation

    def _describe_invalid_cell(self, text: str) -> str:
        if self._values and _is_label(text):
            return "is not a time. If this is a total or a note, and not a request, remove the row."
        if self._layout.time_format:
            return f"is not a time. It does not match --time-format {self._layout.time_format!r}."
        if _TIME_WITHOUT_HOUR.search(text):
            return f"has only minutes and seconds, {_PRECISION_LOSS_ADVICE.format('yyyy-mm-dd hh:mm:ss.000')}"
        return (
            "is not a time. Use a number or a timestamp such as 2027-01-31 14:05:09, or pass --time-format."
        )

    def _parse_cell(self, cell: object, text: str, line: int) -> tuple[float, str]:
        if self._layout.time_format:
            return _convert_datetime(datetime.strptime(text, self._layout.time_format))
        if (type(cell) is float or text.isdecimal()) and isfinite(number := float(text)):
            return number, _NUMBER
        if ":" not in text and "T" not in text:
            if _ROUNDED_UNIX_TIME.fullmatch(text):
                self._rounded_cells.append((line, text))
            return self._decimal_parser.parse(text, len(self._values), line), _NUMBER
        if text.count(":") == 1 and _TIME_WITHOUT_HOUR.search(text):
            raise ValueError  # after a date, `fromisoformat` would parse it as hours and minutes
        if text[4:5] == "-" or ":" not in text:
            try:
                return _convert_datetime(datetime.fromisoformat(text))
            except ValueError:
                pass
        if not (match := _TIMESTAMP.fullmatch(text)):
            raise ValueError
        date, hour, minute, second, meridiem, utc, sign, offset_hours, offset_minutes = match.groups()
        if int(hour) > (12 if meridiem else 23):
            raise ValueError
        hour = int(hour) % 12 + 12 * (meridiem.upper() == "PM") if meridiem else int(hour)
        time_of_day = hour * 3600 + int(minute) * 60 + float((second or "0").replace(",", "."))
        if sign:
            time_of_day -= int(f"{sign}1") * (int(offset_hours) * 3600 + int(offset_minutes or 0) * 60)
        if date not in self._line_and_rows_by_date:
            self._line_and_rows_by_date[date] = line, array("q")
        self._line_and_rows_by_date[date][1].append(len(self._values))
        return time_of_day, _AWARE if utc or sign else _NAIVE

    def _apply_dates(self) -> None:
        """Add the midnight of each non-ISO date to the times of day in its rows."""
        orders = [self._layout.date_order] if self._layout.date_order else list(_DATE_FORMATS_BY_ORDER)
        midnights: dict[str, list[float]] = {order: [] for order in orders}
        for date, (line, _) in self._line_and_rows_by_date.items():
            parsed = {order: time for order in midnights if (time := _parse_date(date, order)) is not None}
            if not parsed:
                raise TraceError(
                    line,
                    f"{_quote_cell(date)} is not a date in the order {' or '.join(midnights)}. "
                    "Use one date format, or pass --time-format.",
                )
            midnights = {order: midnights[order] for order in parsed}
            for order, midnight in parsed.items():
                midnights[order].append(midnight)
        # Only the differences between times matter, so a trace of one day is the same in either order.
        chosen, *alternatives = midnights.values()
        for index, (date, (line, rows)) in enumerate(self._line_and_rows_by_date.items()):
            midnight = chosen[index]
            if any(times[index] - times[0] != midnight - chosen[0] for times in alternatives):
                message = f"{date!r} may have the day or the month first. Pass --date-order dmy or mdy."
                raise TraceError(line, message)
            for row in rows:
                self._values[row] += midnight

    def _infer_unit(
        self, first: float, last: float, header_unit: UnitInference | None, lines: Sequence[int]
    ) -> UnitInference:
        if self._layout.time_unit:
            return UnitInference(self._layout.time_unit, "as requested")
        for unit in ("s", "ms", "us", "ns"):
            scale = SECONDS_PER_UNIT[unit]
            if _MIN_UNIX_TIME <= first * scale <= last * scale <= _MAX_UNIX_TIME:
                if header_unit and header_unit.unit != unit:
                    raise TraceError(
                        lines[0],
                        f"the times may be in {header_unit.unit}, {header_unit.reason}, "
                        f"or be Unix times in {unit}. Pass --time-unit.",
                    )
                return UnitInference(unit, "since they are Unix times")
        if header_unit:
            return header_unit
        if abs(first) <= last - first < _MIN_SPAN_SECONDS / SECONDS_PER_UNIT["ms"]:
            return UnitInference("s", "since any finer unit gives less than a minute")
        raise TraceError(
            lines[self._values.index(last)],
            f"the times range from {first:.15g} on line {lines[self._values.index(first)]} "
            f"to {last:.15g} here, and nothing indicates in what unit. "
            f"Pass --time-unit: {', '.join(SECONDS_PER_UNIT)}. A spreadsheet's dates are in days.",
        )


def join_timestamp(date_cell: object, time_cell: object, line: int) -> str:
    time = str(time_cell).strip()
    timestamp = f"{str(date_cell).strip()} {time}".strip()
    if ":" not in time[:3] and not _is_label(timestamp):  # `TimeColumnParser` has a better error for a label
        message = (
            f"there is a date, and {_quote_cell(time)} is not its time of day. Choose with --time-column."
        )
        raise TraceError(line, message)
    return timestamp


def _is_label(text: str) -> bool:
    """Return whether `text` is a label, as on a row of totals, and not a malformed time."""
    return text[:1].isalpha() and not re.search(r"\d:\d", text)


def _convert_datetime(time: datetime) -> tuple[float, str]:
    if time.tzinfo:
        return time.timestamp(), _AWARE
    return (time - _EPOCH).total_seconds(), _NAIVE


def _parse_date(date: str, order: str) -> float | None:
    normalized = " ".join(re.findall(r"\w+", date))
    for date_format in _DATE_FORMATS_BY_ORDER[order]:
        with suppress(ValueError):
            return datetime.strptime(normalized, date_format).replace(tzinfo=UTC).timestamp()
    return None
