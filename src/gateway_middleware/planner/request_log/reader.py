"""Reading a CSV or JSON Lines file into a `Trace`."""

import csv
import json
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gateway_middleware.planner.request_log.cells import TimeColumnParser, join_timestamp, parse_token_count
from gateway_middleware.planner.request_log.layout import Columns, Layout, TraceError, find_columns
from gateway_middleware.planner.traffic import ProgressCallback, Trace
from gateway_middleware.usage import MAX_TOKENS

type _Row = tuple[int, Columns, Sequence[Any]]
"""A line number, the columns, and the cells."""

_DELIMITERS = (",", ";", "\t", "|", " ")
_MAX_HEADER_LINE = 50
_MAX_CELL_LENGTH = 2**26
"""A log may have a whole prompt in a column beside the counts."""
_MAX_CACHED_SCHEMAS = 1000
_PROGRESS_INTERVAL_ROWS = 10_000


class TraceFile(NamedTuple):
    """A trace, and how its file was interpreted, for the user to verify."""

    trace: Trace
    column_names: dict[str, str]
    """By role: time, input, cached and output."""
    time_interpretation: str


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]


def read_trace(
    path: Path, layout: Layout | None = None, progress: ProgressCallback = lambda _: None
) -> TraceFile:
    """Read the CSV or JSON Lines file at `path`, or raise `TraceError`."""
    layout = layout or Layout()
    lines, inputs, cached, outputs = array("q"), array("q"), array("q"), array("q")
    column_names: dict[str, str] = {}
    previous_columns: Columns | None = None
    # An invalid byte matters only in a column that is parsed, and there it is an error anyway.
    with path.open(encoding=layout.encoding, errors="replace", newline="") as file:
        file_size = os.fstat(file.fileno()).st_size
        delimiter, rows = _read_rows(file, layout)
        # A comma-delimited file has decimal points.
        thousands_separator = layout.thousands or ("," if delimiter == "," else None)
        time_parser = TimeColumnParser(layout, prefer_decimal_point=delimiter in (",", None))

        def parse_count(index: int | None, required: bool) -> int:
            if index is None:
                return 0
            cell = cells[index]
            if type(cell) is str and cell.isdecimal() and len(cell) < 10:
                return int(cell)
            if type(cell) is int and 0 <= cell <= MAX_TOKENS:
                return cell
            try:
                tokens = parse_token_count(cell, thousands_separator)
            except ValueError as error:
                raise TraceError(line, f"{columns.names[index]!r} {error}") from None
            if tokens is None and required and not layout.blank_as_zero:
                message = f"{columns.names[index]!r} has no value. Remove the row, or pass --blank-as-zero."
                raise TraceError(line, message)
            return tokens or 0

        for line, columns, cells in rows:
            if columns is not previous_columns:
                if columns.input is not None:
                    if previous_columns and previous_columns.time_unit != columns.time_unit:
                        raise TraceError(line, "its keys give the time another unit than the previous lines.")
                    previous_columns = columns
                column_names = _get_column_names(columns) | column_names
            if file_size and not len(lines) % _PROGRESS_INTERVAL_ROWS:
                progress(os.lseek(file.fileno(), 0, os.SEEK_CUR) / file_size)
            time_cell = cells[columns.time]
            if columns.date is not None:
                time_cell = join_timestamp(cells[columns.date], time_cell, line)
            time_parser.add_cell(time_cell, line)
            input_tokens, cached_tokens = parse_count(columns.input, True), parse_count(columns.cached, False)
            for index in columns.extra_input:
                input_tokens += parse_count(index, False)
            if cached_tokens > input_tokens:
                message = f"{cached_tokens:,} tokens are cached, of {input_tokens:,} input tokens."
                raise TraceError(line, f"{message} The input column must include cached tokens.")
            lines.append(line)
            inputs.append(input_tokens)
            cached.append(cached_tokens)
            outputs.append(parse_count(columns.output, True))
            for index in columns.extra_output:
                outputs[-1] += parse_count(index, False)
    if not lines:
        raise TraceError(None, "has no requests.")
    for role in ("input", "cached", "output"):
        if role not in column_names and (role != "cached" or layout.cached_column):
            raise TraceError(None, f"no line has the {role} column. Check --{role}-column.")
    header_unit = previous_columns.time_unit if previous_columns else None
    seconds, interpretation = time_parser.compute_seconds(header_unit, lines)
    progress(1)
    return TraceFile(_sort_trace(Trace(seconds, inputs, cached, outputs)), column_names, interpretation)


def _get_column_names(columns: Columns) -> dict[str, str]:
    extras = {"time": (), "input": columns.extra_input, "cached": (), "output": columns.extra_output}
    return {
        role: " + ".join(columns.names[index] for index in (main_index, *extra_indexes))
        for role, extra_indexes in extras.items()
        if (main_index := getattr(columns, role)) is not None
    }


def _sort_trace(trace: Trace) -> Trace:
    if all(earlier <= later for earlier, later in pairwise(trace.time)):
        return trace
    order = sorted(range(len(trace.time)), key=trace.time.__getitem__)
    counts = (
        array("q", map(column.__getitem__, order)) for column in (trace.input, trace.cached, trace.output)
    )
    return Trace(array("d", map(trace.time.__getitem__, order)), *counts)


def _read_rows(lines: Iterator[str], layout: Layout) -> tuple[str | None, Iterator[_Row]]:
    """Return the delimiter of `lines`, which is None for JSON, and their non-empty rows."""
    head = list(islice(lines, _MAX_HEADER_LINE))
    prefix = "".join(head).lstrip()
    if not prefix:
        raise TraceError(None, "is empty.")
    if prefix[:100].count("\0") > 3:
        raise TraceError(None, "is not UTF-8 text. Save it as UTF-8, or pass --encoding, such as utf-16.")
    if prefix[0] == "[" and prefix[1:].lstrip().startswith("{"):
        raise TraceError(None, "is one JSON array. Write one object per line, as `jq -c '.[]'` does.")
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_LENGTH))
    for index, line in enumerate(head):
        if line.lstrip().startswith("{"):
            if index and layout.count_required_roles(_find_header(head[:index], layout).names) == 3:
                break  # the brace is in a CSV cell
            return None, _iter_json_rows(chain(head[index:], lines), index, layout)
    index, delimiter, names = _find_header(head, layout)
    columns = find_columns(names, layout, index + 1)
    return delimiter, _iter_csv_rows(chain(head[index + 1 :], lines), index + 1, delimiter, columns)


def _find_header(head: Sequence[str], layout: Layout) -> _Header:
    """Return the first line of `head` that names all columns, or else the closest match, for the error."""
    candidates = [
        _Header(index, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for index, line in enumerate(head)
        for delimiter in _DELIMITERS
    ]

    def score_header(header: _Header) -> tuple[int, bool]:
        # A title such as "input and output by time" must lose to a real header.
        penalty = 3 * (header.delimiter == " ")
        return layout.count_required_roles(header.names) * 2 - penalty, len(header.names) >= 3

    header = max(candidates, key=score_header)
    return header._replace(names=[name.strip() for name in header.names])


def _iter_csv_rows(
    lines: Iterable[str], line_offset: int, delimiter: str, columns: Columns
) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    names = columns.names
    min_width = max(index for index, name in enumerate(names) if name) + 1
    time_index, time_name = columns.time, names[columns.time]
    line = line_offset + 1
    try:
        for cells in reader:
            if len(cells) != len(names):
                is_truncated = len(cells) < min_width and any(map(str.strip, cells))
                if is_truncated or any(map(str.strip, cells[len(names) :])):
                    raise TraceError(
                        line,
                        f"the header has {len(names)} cells, and this row has {len(cells)}. "
                        f"Fix or remove the row, and quote any cell that contains {delimiter!r}.",
                    )
                cells += [""] * (len(names) - len(cells))
            # Concatenated files repeat their header.
            time_cell = cells[time_index].strip().lstrip("\ufeff")
            if time_cell != time_name and (time_cell or any(map(str.strip, cells))):
                yield line, columns, cells
            line = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(line, f"is not valid CSV ({error}). Look for an unmatched quote.") from None


def _iter_json_rows(lines: Iterable[str], line_offset: int, layout: Layout) -> Iterator[_Row]:
    # Not msgspec, which rejects the NaNs and lone surrogates that real logs have in other fields.
    decode = json.JSONDecoder().decode
    # A key such as `cached_tokens` may be on some lines only, so each set of keys has its own columns.
    columns_by_keys: dict[tuple[str, ...], Columns] = {}
    # A failed request's line may have no usage at all.
    optional_roles = ("input", "output") if layout.blank_as_zero else ()
    for line, text in enumerate(lines, line_offset + 1):
        if text.isspace() or text.startswith(("#", "//")):
            continue
        try:
            record = decode(text.lstrip("\ufeff"))
            if not isinstance(record, dict):
                raise ValueError("it does not begin with {")
            if dict in map(type, record.values()):
                record = dict(_flatten_record(record, ""))
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}: character {error.pos + 1}"
            raise TraceError(line, f"is not a JSON object ({cause}). Write one object per line.") from None
        if not record:
            continue
        if (columns := columns_by_keys.get(keys := tuple(record))) is None:
            if len(columns_by_keys) == _MAX_CACHED_SCHEMAS:
                columns_by_keys.clear()
            columns = columns_by_keys[keys] = find_columns(keys, layout, line, optional_roles)
        yield line, columns, list(record.values())


def _flatten_record(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
