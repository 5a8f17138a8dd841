"""Detect whether a backup and the database that it replaces have a common history."""

from collections.abc import Collection

import sqlalchemy as sa

from probetrack.store.policy import declare_policy
from probetrack.store.schema import metadata

# A random id from the migration to revision 0010, and those of related databases that it replaced.
database_ids = sa.Table(
    "database_ids",
    metadata,
    sa.Column("id", sa.Uuid, primary_key=True),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

# By table: a value that unrelated databases do not share (random, or a time in microseconds).
_FINGERPRINTS = {
    "database_ids": "id",
    "revocation_log": "hash",
    "tokens": "hash",
    "join_tokens": "hash",
    "sources": "hash",
    "models": "extract(epoch FROM created)",
    "audit": "extract(epoch FROM time)",
    "positions": "extract(epoch FROM stored)",
}


def save_fingerprints(connection: sa.Connection, tables: Collection[str]) -> None:
    """Copy the fingerprints in `tables` to a temporary table, before the tables are dropped."""
    connection.exec_driver_sql("CREATE TEMPORARY TABLE fingerprints (value text) ON COMMIT DROP")
    for table in _FINGERPRINTS.keys() & tables:
        values = f"SELECT DISTINCT {_FINGERPRINTS[table]}::text FROM {table}"
        connection.exec_driver_sql(f"INSERT INTO fingerprints {values}")


def has_saved_fingerprint(connection: sa.Connection) -> bool:
    """Return whether the restored tables hold any value that `save_fingerprints` copied."""
    queries = (
        f"SELECT EXISTS (SELECT FROM {table} JOIN fingerprints ON value = {expression}::text)"
        for table, expression in _FINGERPRINTS.items()
    )
    return any(connection.scalar(sa.text(query)) for query in queries)
