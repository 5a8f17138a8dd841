"""The device numbers that admins have erased, so that a restore can erase them again."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, metadata
from probetrack.store.sites import sites

# It has no foreign key: an entry must outlive its site, which a restore can bring back.
erasure_log = sa.Table(
    "erasure_log",
    metadata,
    sa.Column("site_id", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, primary_key=True),
    sa.Column("erased", Timestamp, primary_key=True, server_default=sa.func.now()),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


def log_erasure(connection: sa.Connection, site_key: int, device: int) -> None:
    site_id = sa.select(sites.c.id).filter_by(key=site_key).scalar_subquery()
    entry = insert(erasure_log).values(site_id=site_id, number=device)
    connection.execute(entry.on_conflict_do_nothing())
