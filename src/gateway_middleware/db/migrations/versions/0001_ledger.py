"""Create the tables for endpoints, reservations, services, limits, the audit log and idempotency records."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, DateTime, ForeignKey, Integer, Text, text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "gateway_endpoints",
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False, index=True),
        Column("name", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("workspace", Text, nullable=False),
        Column("deleted_at", DateTime(timezone=True)),
    )
    not_deleted = text("deleted_at IS NULL")
    options: dict[str, Any] = {"unique": True, "sqlite_where": not_deleted, "postgresql_where": not_deleted}
    op.create_index("gateway_endpoint_name", "gateway_endpoints", ["name"], **options)
    op.create_index("gateway_endpoint_owner", "gateway_endpoints", ["model", "workspace"], **options)
    op.create_table(
        "gateway_reservations",
        Column("id", Text, primary_key=True),
        Column("revision", BigInteger, nullable=False, index=True),
        Column("endpoint_id", Text, ForeignKey("gateway_endpoints.id"), nullable=False),
        Column("units", Integer, nullable=False),
        Column("term_months", Integer, nullable=False),
        Column("starts_at", DateTime(timezone=True), nullable=False),
        Column("expires_at", DateTime(timezone=True), nullable=False),
        Column("unit_price", Text, nullable=False),
        Column("renews", Text, ForeignKey("gateway_reservations.id"), unique=True),
    )
    for table, key in (("services", ["name"]), ("limits", ["service", "level", "principal"])):
        op.create_table(
            f"gateway_{table}",
            *(Column(name, Text, primary_key=True) for name in key),
            Column("revision", BigInteger, nullable=False, index=True),
            Column("settings", Text),
        )
    op.create_table(
        "gateway_audit",
        Column("id", BigInteger, primary_key=True, autoincrement=False),
        Column("stamp", Text, nullable=False),
        Column("at", DateTime(timezone=True), nullable=False),
        *(Column(name, Text, nullable=False) for name in ("principal", "action", "target", "subject")),
        Column("before", Text),
        Column("after", Text),
    )
    op.create_table(
        "gateway_answers",
        Column("key", Text, primary_key=True),
        Column("request", Text, nullable=False),
        Column("answer", Text, nullable=False),
    )
