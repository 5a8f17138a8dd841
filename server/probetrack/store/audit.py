"""The audit log: reads of individual devices, and changes of enrolments and destinations."""

from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from probetrack.store.policy import RetentionRule, declare_policy
from probetrack.store.schema import Timestamp, define_site_column, metadata
from probetrack.store.tokens import Token

# Identical entries within this window are logged once, because the dashboard polls.
DEDUPLICATION_WINDOW = timedelta(minutes=1)

audit = sa.Table(
    "audit",
    metadata,
    define_site_column(),
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    sa.Column("time", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("token_id", sa.Integer, nullable=False),
    sa.Column("who", sa.Text, nullable=False),
    sa.Column("action", sa.Text, nullable=False),
    sa.Column("subject", sa.Text),
    sa.Index(None, "site", "time"),
    info=declare_policy(
        erase_by=[], retention=[RetentionRule("time", timedelta(days=365))], in_backup=True
    ),
)


def record_action(
    connection: sa.Connection, site_key: int, token: Token, action: str, subject: str | None = None
) -> None:
    entry = {"site": site_key, "token_id": token.id, "action": action, "subject": subject}
    duplicates = (
        sa.select(audit.c.id)
        .filter_by(**entry)
        .where(audit.c.time > sa.func.now() - DEDUPLICATION_WINDOW)
    )
    if connection.scalar(duplicates.limit(1)) is None:
        connection.execute(audit.insert().values(**entry, who=token.name))


def load_entries(
    connection: sa.Connection, site_key: int, before_id: int | None, limit: int
) -> list[dict[str, Any]]:
    """Return up to `limit` entries with an id below `before_id`, newest first."""
    time = sa.cast(sa.extract("epoch", audit.c.time), sa.Double).label("time")
    query = sa.select(time, *audit.c["id", "token_id", "who", "action", "subject"])
    query = query.where(audit.c.site == site_key).order_by(audit.c.id.desc()).limit(limit)
    if before_id is not None:
        query = query.where(audit.c.id < before_id)
    return [dict(row) for row in connection.execute(query).mappings()]
