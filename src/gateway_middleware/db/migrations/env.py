"""The Alembic environment script."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
