"""Add the generation column, which distinguishes services that reuse a name."""

from alembic import op
from sqlalchemy import BigInteger, Column

revision = "service_lives"
down_revision = "sign_ins"


def upgrade() -> None:
    op.add_column("gateway_services", Column("life", BigInteger, nullable=False, server_default="0"))
