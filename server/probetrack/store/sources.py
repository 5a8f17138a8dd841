"""Other systems that report to a site. Only the hash of each one's secret is stored."""

import secrets
from typing import Literal, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.common.errors import ConflictError, NotFoundError
from probetrack.store.policy import declare_policy
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import sites
from probetrack.store.tokens import generate_secret, hash_secret

SourceKind = Literal["find3", "meraki"]

sources = sa.Table(
    "sources",
    metadata,
    define_site_column(),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("delay_s", sa.Double, nullable=False),
    sa.Column("validator", sa.Text),
    # Identifies the source in a URL; it is not a secret.
    sa.Column("handle", sa.Text, nullable=False, unique=True),
    sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class Source(NamedTuple):
    site_id: str
    name: str
    kind: SourceKind
    delay_s: float
    validator: str | None
    handle: str
    hash: bytes


_SELECT_SOURCES = sa.select(sites.c.id, *sources.c[Source._fields[1:]]).join_from(sources, sites)


def create_source(
    connection: sa.Connection,
    site_key: int,
    name: str,
    kind: SourceKind,
    *,
    delay_s: float,
    validator: str | None,
) -> tuple[str, str]:
    """Return its handle, and its secret, which cannot be read again."""
    handle, secret = secrets.token_hex(12), generate_secret()
    row = insert(sources).values(site=site_key, name=name, kind=kind, delay_s=delay_s)
    row = row.values(validator=validator, handle=handle, hash=hash_secret(secret))
    if connection.scalar(row.on_conflict_do_nothing().returning(sources.c.name)) is None:
        raise ConflictError(f"name: the site already has a source {name!r}")
    return handle, secret


def list_sources(connection: sa.Connection, site_key: int) -> list[Source]:
    query = _SELECT_SOURCES.where(sources.c.site == site_key).order_by(sources.c.name)
    return [Source(*row) for row in connection.execute(query)]


def find_source(connection: sa.Connection, kind: SourceKind, **match: str | bytes) -> Source | None:
    """Look a source up by `handle` or by `hash`."""
    conditions = [sources.c[column] == value for column, value in match.items()]
    row = connection.execute(_SELECT_SOURCES.where(sources.c.kind == kind, *conditions)).first()
    return None if row is None else Source(*row)


def delete_source(connection: sa.Connection, site_key: int, name: str) -> None:
    if not connection.execute(sources.delete().filter_by(site=site_key, name=name)).rowcount:
        raise NotFoundError(f"the site has no source {name!r}")
