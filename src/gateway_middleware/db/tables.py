"""The ledger's tables, as of the latest migration.

Every change appends to the audit log, whose last id is the ledger's revision. Each row stores the revision
that last wrote it, and deletes are soft, so a worker synchronizes by reading the rows above its revision.
Table names are prefixed because the database may be shared with the app.
"""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import Column, Dialect, ForeignKey, Index, MetaData, Table, text
from sqlalchemy.types import BigInteger, DateTime, Integer, Text, TypeDecorator

VERSION_TABLE = "gateway_schema"

_NOT_DELETED: dict[str, Any] = dict.fromkeys(["sqlite_where", "postgresql_where"], text("deleted_at IS NULL"))


class _UtcDateTime(TypeDecorator[datetime]):
    """A UTC timestamp. SQLite stores no time zone, and PostgreSQL returns the session's."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class _DecimalText(TypeDecorator[Decimal]):
    """An exact decimal. SQLite would store a NUMERIC as a float."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Decimal | None, dialect: Dialect) -> str:
        return str(value)

    def process_result_value(self, value: Any, dialect: Dialect) -> Decimal:
        return Decimal(value)


def _build_revision_column() -> Column[int]:
    return Column("revision", BigInteger, nullable=False, index=True)


metadata = MetaData()

endpoints = Table(
    "gateway_endpoints",
    metadata,
    Column("id", Text, primary_key=True),
    _build_revision_column(),
    Column("name", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("workspace", Text, nullable=False),
    Column("deleted_at", _UtcDateTime),
    Index("gateway_endpoint_name", "name", unique=True, **_NOT_DELETED),
    Index("gateway_endpoint_owner", "model", "workspace", unique=True, **_NOT_DELETED),
)

reservations = Table(
    "gateway_reservations",
    metadata,
    Column("id", Text, primary_key=True),
    _build_revision_column(),
    Column("endpoint_id", Text, ForeignKey("gateway_endpoints.id"), nullable=False),
    Column("units", Integer, nullable=False),
    Column("term_months", Integer, nullable=False),
    Column("starts_at", _UtcDateTime, nullable=False),
    Column("expires_at", _UtcDateTime, nullable=False),
    Column("unit_price", _DecimalText, nullable=False),
    Column("renews", Text, ForeignKey("gateway_reservations.id"), unique=True),
)

# In `services` and `limits`, `settings` is the config table as JSON, or NULL after deletion.
services = Table(
    "gateway_services",
    metadata,
    Column("name", Text, primary_key=True),
    _build_revision_column(),
    Column("life", BigInteger, nullable=False, server_default="0"),  # `LedgerState.generations`
    Column("settings", Text),
)

limits = Table(
    "gateway_limits",
    metadata,
    Column("service", Text, primary_key=True),
    Column("level", Text, primary_key=True),
    Column("principal", Text, primary_key=True),
    _build_revision_column(),
    Column("settings", Text),
)

audit = Table(
    "gateway_audit",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("stamp", Text, nullable=False),  # `LedgerState.revision_nonce`
    Column("at", _UtcDateTime, nullable=False),
    Column("principal", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("subject", Text, nullable=False),  # the model or service whose managers may read the entry
    Column("before", Text),
    Column("after", Text),
)

idempotency_records = Table(
    "gateway_answers",
    metadata,
    Column("key", Text, primary_key=True),  # a hash of the principal and its idempotency key
    Column("request", Text, nullable=False),  # a hash of the operation and its arguments
    Column("answer", Text, nullable=False),  # the response JSON
)

console_sessions = Table(
    "gateway_sign_ins",
    metadata,
    Column("id", Text, primary_key=True),
    Column("principal", Text, nullable=False, index=True),
    Column("sealed_key", Text, nullable=False),
    Column("expires_at", _UtcDateTime, nullable=False, index=True),
)
