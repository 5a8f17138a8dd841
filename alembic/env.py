"""Migrations run on the connection in `config.attributes`, or else on the configured database."""

import sqlalchemy as sa
from alembic import context

from probetrack.config import Settings
from probetrack.connections import connect_database
from probetrack.store.partitions import PARTITION_NAME
from probetrack.store.schema import load_schema, metadata


def is_declared(name: str | None, kind: str, parents: object) -> bool:
    """Daily partitions are created at run time, not by migrations."""
    return not (kind == "table" and PARTITION_NAME.fullmatch(name or ""))


def run_migrations(connection: sa.Connection) -> None:
    # Upgrading needs only the naming convention, and importing every table takes over a second.
    target_metadata = metadata if context.config.attributes.get("only_upgrades") else load_schema()
    context.configure(connection, target_metadata=target_metadata, include_name=is_declared)
    context.run_migrations()


if (shared_connection := context.config.attributes.get("connection")) is not None:
    run_migrations(shared_connection)
else:
    with connect_database(Settings.from_environment()).begin() as new_connection:
        run_migrations(new_connection)
