"""Create the table of console sessions."""

from alembic import op
from sqlalchemy import Column, DateTime, Text

revision = "sign_ins"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "gateway_sign_ins",
        Column("id", Text, primary_key=True),
        Column("principal", Text, nullable=False, index=True),
        Column("sealed_key", Text, nullable=False),
        Column("expires_at", DateTime(timezone=True), nullable=False, index=True),
    )
