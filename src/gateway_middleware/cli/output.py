"""Command output: tables for people, and JSON for scripts."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gateway_middleware.cli.errors import escape_control_characters
from gateway_middleware.formatting import format_money

type Row = Mapping[str, object]
"""The cells of a table row, by heading."""
type Columns[T] = Mapping[str, Callable[[T], object]]
"""Maps each heading of a table to the function that gets its cell from an API object."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for a script.")

_UNLIMITED_WIDTH = 10_000


def print_line(text: str = "", *, style: str = "", stderr: bool = False) -> None:
    """Print `text`, which is never interpreted as markup."""
    _create_console(stderr).print(Text(escape_control_characters(text), style), soft_wrap=True)


def print_json(value: object) -> None:
    """Print `value` as the API encodes it."""
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def print_table(rows: Sequence[Row], *, empty_text: str = "None.") -> None:
    """Print `rows` with numbers right-aligned, or `empty_text` if there are none."""
    if not rows:
        print_line(empty_text)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in rows[0]:
        is_numeric = any(isinstance(row[heading], int | Decimal) for row in rows)
        table.add_column(heading, justify="right" if is_numeric else "left")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(format_value(cell))) for cell in row.values()))
    console = _create_console()
    table_width = console.measure(table, options=console.options.update_width(_UNLIMITED_WIDTH)).maximum
    if table_width <= console.width:
        console.print(table)
        return
    # A truncated or wrapped name or id could not be copied, so each cell gets a line.
    heading_width = max(map(len, rows[0]))
    for index, row in enumerate(rows):
        if index:
            print_line()
        for heading, cell in row.items():
            print_line(f"{heading:{heading_width}}  {format_value(cell)}")


def print_result[T](
    result: T | Iterable[T], columns: Columns[T], as_json: bool = False, *, empty_text: str = "None."
) -> None:
    """Print `result`, one API object or an iterable of them, as JSON or as a table with `columns`."""
    items = list(result) if isinstance(result, Iterable) else [result]
    if as_json:
        print_json(items if isinstance(result, Iterable) else result)
    else:
        rows = [{heading: get_cell(item) for heading, get_cell in columns.items()} for item in items]
        print_table(rows, empty_text=empty_text)


def print_deletion(text: str, as_json: bool) -> None:
    if as_json:
        print_json(None)
    else:
        print_line(text)


def format_value(value: object) -> str:
    """Format `value` for display. A `Decimal` is money, and times are in UTC, as terms are."""
    match value:
        case None:
            return "-"
        case int():
            return f"{value:,}"
        case Decimal():
            return format_money(value)
        case datetime():
            return f"{value.astimezone(UTC):%Y-%m-%d %H:%MZ}"
        case tuple() | list():
            return ", ".join(map(format_value, value))
    return str(value)


def _create_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _UNLIMITED_WIDTH)
