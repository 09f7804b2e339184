"""The ledger's Alembic migrations. A released revision is never edited."""

from pathlib import Path
from threading import Lock

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection

from gateway_middleware.db.tables import VERSION_TABLE
from gateway_middleware.errors import ConfigError

_SCRIPT_DIRECTORY = Path(__file__).parent

# Alembic stores the running migration's context in globals.
_migration_lock = Lock()


def migrate(
    connection: Connection,
    versions_directory: Path = _SCRIPT_DIRECTORY / "versions",
    version_table: str = VERSION_TABLE,
) -> None:
    """Apply the pending revisions in `versions_directory`, inside the transaction of `connection`."""
    config = Config(attributes={"connection": connection, "version_table": version_table})
    options = {"script_location": _SCRIPT_DIRECTORY, "version_locations": versions_directory}
    for key, value in (options | dict.fromkeys(["path_separator", "version_path_separator"], "os")).items():
        config.set_main_option(key, str(value).replace("%", "%%"))
    with _migration_lock:
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise ConfigError(
                f"storage.ledger: was written by a later version of the gateway ({error}). Upgrade this one."
            ) from None
