"""Run the Alembic migrations."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from probetrack.common.errors import ServiceError
from probetrack.config import Settings

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_MIGRATION_LOCK = 0x70726F6265


def build_alembic_config(connection: sa.Connection) -> Config:
    packaged_directory, checkout_directory = (
        _PACKAGE_DIRECTORY / "migrations",
        _PACKAGE_DIRECTORY.parents[1] / "alembic",
    )
    config = Config(attributes={"connection": connection})
    directory = (
        packaged_directory if (packaged_directory / "env.py").exists() else checkout_directory
    )
    config.set_main_option("script_location", str(directory).replace("%", "%%"))
    return config


def migrate_database(database: sa.Engine, settings: Settings | None = None) -> None:
    """`settings` has the key that encrypts secrets; by default, it is the environment's."""
    with database.begin() as connection:
        upgrade_schema(connection, settings)


def upgrade_schema(connection: sa.Connection, settings: Settings | None) -> None:
    """Run the pending migrations in the transaction of `connection`."""
    try:
        # Several processes may start at once.
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config = build_alembic_config(connection)
        config.attributes.update(only_upgrades=True, settings=settings)
        command.upgrade(config, "head")
    except CommandError as error:
        raise ServiceError(f"the database belongs to a newer probetrack: {error}") from None
    except sa.exc.ProgrammingError as error:
        cause = str(error.orig).splitlines()[0]
        raise ServiceError(f"cannot set up the database's tables: {cause}") from None
