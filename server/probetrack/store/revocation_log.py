"""The hashes of revoked credentials and removed destinations, so that a restore can revoke again.

Triggers (revision 0010) write the log whenever such a row is deleted or a join token is replaced.
A destination that is deleted with its site is not logged, so it is restored with the site.
"""

import sqlalchemy as sa

from probetrack.store.policy import declare_policy
from probetrack.store.schema import metadata

revocation_log = sa.Table(
    "revocation_log",
    metadata,
    sa.Column("hash", sa.LargeBinary, primary_key=True),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

CREDENTIAL_TABLES = ("tokens", "join_tokens", "sources")
# By table: the SQL expression that describes a row to the user.
_SITE_ID = "(SELECT id FROM sites WHERE key = site)"
_DESCRIPTIONS = {
    "destinations": f"format('destination %L for site %s', name, {_SITE_ID})",
    "tokens": "format('%s token %s (id %s) for %s', role, quote_literal(name), id,"
    " coalesce('site ' || site, 'every site'))",
    "join_tokens": f"format('join token of sniffer %L for site %s', sniffer, {_SITE_ID})",
    "sources": f"format('source %L for site %s', name, {_SITE_ID})",
}
# The same expression as in the trigger function `log_removed_destination`.
_DESTINATION_HASH = "sha256(convert_to(concat_ws(' ', id, origin, name), 'UTF8'))"


def revoke_rows(connection: sa.Connection, table: str, condition: str) -> list[str]:
    """Delete the rows of `table` that are in the log or match `condition`, and describe them."""
    row_hash = _DESTINATION_HASH if table == "destinations" else "hash"
    deletion = f"""
        DELETE FROM {table} WHERE {row_hash} IN (SELECT hash FROM revocation_log) OR ({condition})
        RETURNING {_DESCRIPTIONS[table]}
    """
    return list(connection.scalars(sa.text(deletion)))


def describe_rows(connection: sa.Connection, table: str, condition: str) -> list[str]:
    query = f"SELECT {_DESCRIPTIONS[table]} FROM {table} WHERE {condition}"
    return list(connection.scalars(sa.text(query)))
