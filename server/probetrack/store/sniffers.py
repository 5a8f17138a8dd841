"""Sniffers' credentials, and the single-use join tokens that issue them. Only hashes are stored."""

from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.store.keys import renew_later_keys
from probetrack.store.policy import declare_policy
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import StoredSite, lock_site, sites
from probetrack.store.tokens import create_token, generate_secret, hash_secret, tokens

JOIN_TOKEN_TTL_S = 86_400

join_tokens = sa.Table(
    "join_tokens",
    metadata,
    define_site_column(),
    sa.Column("sniffer", sa.Text, primary_key=True),
    sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("expires", sa.Double, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

# A sniffer's Redis user lives as long as its API token. The password is not the token, since
# Redis may be reached with no TLS where the API has it.
redis_logins = sa.Table(
    "redis_logins",
    metadata,
    sa.Column(
        "token", sa.Integer, sa.ForeignKey("tokens.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("hash", sa.LargeBinary, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class RedisLogin(NamedTuple):
    token_id: int
    sniffer: str
    password_hash: bytes


class SnifferSecrets(NamedTuple):
    token_id: int
    token: str
    redis_password: str


def issue_join_token(connection: sa.Connection, site_key: int, sniffer: str, expires: float) -> str:
    """Return a new token, which replaces the sniffer's unused one."""
    secret = generate_secret()
    changes = {"hash": hash_secret(secret), "expires": expires}
    row = insert(join_tokens).values(site=site_key, sniffer=sniffer, **changes)
    connection.execute(row.on_conflict_do_update(join_tokens.primary_key, set_=changes))
    return secret


def redeem_join_token(connection: sa.Connection, secret: str, now: float) -> tuple[str, str] | None:
    """Delete the token and return (site id, sniffer id), or None if it is invalid or expired."""
    site_key = connection.scalar(sa.select(join_tokens.c.site).filter_by(hash=hash_secret(secret)))
    if site_key is None:
        return None
    lock_site(connection, site_key)  # A concurrent change of plan may delete the sniffer.
    deletion = join_tokens.delete().filter_by(hash=hash_secret(secret))
    deletion = deletion.where(join_tokens.c.expires > now, join_tokens.c.site == sites.c.key)
    row = connection.execute(deletion.returning(sites.c.id, join_tokens.c.sniffer)).first()
    return None if row is None else (row.id, row.sniffer)


def create_credentials(connection: sa.Connection, site_id: str, sniffer: str) -> SnifferSecrets:
    token, secret = create_token(connection, sniffer, "sniffer", site_id)
    password = generate_secret()
    connection.execute(redis_logins.insert().values(token=token.id, hash=hash_secret(password)))
    return SnifferSecrets(token.id, secret, password)


def delete_credentials(connection: sa.Connection, site: StoredSite, sniffer: str) -> bool:
    """Delete the sniffer's credentials and join token; return whether it had joined."""
    lock_site(connection, site.key)
    connection.execute(join_tokens.delete().filter_by(site=site.key, sniffer=sniffer))
    token_deletion = tokens.delete().filter_by(site=site.id, name=sniffer, role="sniffer")
    return bool(connection.execute(token_deletion).rowcount)


def delete_orphaned_credentials(connection: sa.Connection, site: StoredSite, now: float) -> bool:
    """Revoke every sniffer that is not in `site.plan`; return whether any had joined."""
    sniffer_ids = site.plan.sniffer_ids
    join_token_deletion = join_tokens.delete().filter_by(site=site.key)
    connection.execute(join_token_deletion.where(join_tokens.c.sniffer.not_in(sniffer_ids)))
    token_deletion = tokens.delete().filter_by(site=site.id, role="sniffer")
    if not connection.execute(token_deletion.where(tokens.c.name.not_in(sniffer_ids))).rowcount:
        return False
    renew_later_keys(connection, site.key, now)
    return True


def list_logins(connection: sa.Connection, site_id: str) -> list[RedisLogin]:
    query = sa.select(tokens.c.id, tokens.c.name, redis_logins.c.hash).join(redis_logins)
    return [RedisLogin(*row) for row in connection.execute(query.where(tokens.c.site == site_id))]
