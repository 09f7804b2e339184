"""Bulk reads and writes that transfer many rows as one JSON value.

The SQLite driver releases the GIL for each row, and takes milliseconds to reacquire it in a busy worker.
As one value, any number of rows cost one such wait, and the database does the work without the GIL.
"""

from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from itertools import batched
from typing import Any

import msgspec
from sqlalchemy import Column, Connection, Select, Table, Text, TextClause, cast, func, select, text

Row = tuple[Any, ...]
"""The garbage collector untracks tuples of scalars, whereas many lists would trigger full collections."""

_MAX_NAME_LENGTH = 256
# The PostgreSQL statement timeout is ten seconds. A batch that exceeded it would never be written.
_ROWS_PER_STATEMENT = 10_000

# By dialect: the SQL for the rows of a JSON array, and for the value at an index of such a row.
_JSON_SQL = {
    "sqlite": ("json_each(:rows)", "json_extract(value, '$[{}]')"),
    "postgresql": ("jsonb_array_elements(CAST(:rows AS jsonb))", "value ->> {}"),
}


def fetch_rows(connection: Connection, query: Select[Any]) -> list[Row]:
    """Return all rows of `query`."""
    columns = query.subquery().c
    if connection.dialect.name == "sqlite":
        json_rows = func.json_group_array(func.json_array(*columns))
    else:
        json_rows = func.json_agg(func.json_build_array(*columns))
    return msgspec.json.decode(connection.scalar(select(cast(json_rows, Text))) or "[]", type=list[Row])


def upsert_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Insert `rows`, whose keys may repeat. A column is overwritten unless its `info` has a `merge` rule."""
    for chunk in batched(rows, _ROWS_PER_STATEMENT, strict=False):
        json_rows = msgspec.json.encode(chunk).decode()
        connection.execute(_build_upsert(connection.dialect.name, table), {"rows": json_rows})


def to_stored_name(name: str) -> str:
    """Return a principal's `name` as it is stored. A name that SQL rejects would block its whole batch."""
    if len(name) <= _MAX_NAME_LENGTH and name.isprintable():
        return name
    escaped = name.encode("unicode_escape")
    return f"{escaped[: _MAX_NAME_LENGTH - 17].decode()}~{sha256(escaped).hexdigest()[:16]}"


@cache
def _build_upsert(dialect: str, table: Table) -> TextClause:
    source, element_template = _JSON_SQL[dialect]
    values, keys, assignments = [], [], []
    for index, column in enumerate(table.c):
        sql_type = "DOUBLE PRECISION" if column.type.python_type is float else column.type
        value = f"CAST({element_template.format(index)} AS {sql_type})"
        if column.primary_key:
            values.append(value)
            keys.append(column.name)
        else:
            values.append(f"{column.info.get('merge', 'max')}({value})")
            assignments.append(f"{column.name} = {_build_merge_expression(column)}")
    return text(
        f"INSERT INTO {table.name} ({', '.join(table.c.keys())}) SELECT {', '.join(values)} FROM {source} "
        f"GROUP BY {', '.join(str(index + 1) for index in range(len(keys)))} "
        f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {', '.join(assignments)}"
    )


def _build_merge_expression(column: Column[Any]) -> str:
    old, new = f"{column.table.name}.{column.name}", f"excluded.{column.name}"
    expressions = {"sum": f"{old} + {new}", "max": f"CASE WHEN {old} > {new} THEN {old} ELSE {new} END"}
    return expressions.get(column.info.get("merge", ""), new)
