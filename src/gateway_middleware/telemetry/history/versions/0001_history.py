"""Create the tables for metrics, usage, principals' recent activity, shadow hits and committed batches."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    metric_keys = {"series": Text, "step": BigInteger, "start": BigInteger}
    _create_table("gateway_metrics", metric_keys, counts=Text, sketches=Text)
    op.create_index("gateway_metrics_age", "gateway_metrics", ["step", "start"])
    dimensions = dict.fromkeys(["principal", "kind", "workspace", "service", "endpoint"], Text)
    usage_keys = {"grain": Text, "start": BigInteger, **dimensions, "overflow": BigInteger, "price": Text}
    usage_counts = dict.fromkeys(["requests", "input", "cached", "output"], BigInteger)
    _create_table("gateway_usage", usage_keys, **usage_counts, unit_minutes=Double)
    principal_keys = {"start": BigInteger, "service": Text, "principal": Text, "kind": Text}
    activity_counts = dict.fromkeys(["requests", "refusals", "tokens"], BigInteger)
    _create_table("gateway_callers", principal_keys, **activity_counts, memberships=Text)
    _create_table("gateway_shadowed", {**principal_keys, "level": Text}, requests=BigInteger, last_at=Double)
    _create_table("gateway_batches", {"writer": Text}, number=BigInteger, start=BigInteger)


def _create_table(table: str, keys: dict[str, Any], **values: Any) -> None:
    op.create_table(
        table,
        *(Column(name, type_, primary_key=True, autoincrement=False) for name, type_ in keys.items()),
        *(Column(name, type_, nullable=False) for name, type_ in values.items()),
        sqlite_with_rowid=table == "gateway_metrics",
    )
