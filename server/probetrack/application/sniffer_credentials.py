"""Issue a sniffer's join token, exchange it for credentials, and revoke those."""

import time
from typing import NamedTuple

import sqlalchemy as sa

from probetrack.common.errors import NotFoundError
from probetrack.connections import Backend
from probetrack.store import sniffers
from probetrack.store.keys import renew_later_keys
from probetrack.store.sites import StoredSite, load_site, lock_site
from probetrack.stream.logins import get_user_name, sync_logins


class IssuedCredentials(NamedTuple):
    site: str
    sniffer: str
    token: str
    redis_user: str
    redis_password: str


def create_join_token(backend: Backend, site: StoredSite, sniffer_id: str) -> tuple[str, float]:
    """Return a single-use token and its expiry in Unix seconds."""
    expires = time.time() + sniffers.JOIN_TOKEN_TTL_S
    with backend.database.begin() as connection:
        lock_site(connection, site.key)  # A concurrent change of plan may delete the sniffer.
        if sniffer_id not in load_site(connection, site.id).plan.sniffer_ids:
            raise NotFoundError(f"the site has no sniffer {sniffer_id!r}; add it to the plan first")
        return sniffers.issue_join_token(connection, site.key, sniffer_id, expires), expires


def exchange_join_token(backend: Backend, secret: str) -> IssuedCredentials | None:
    """Replace the sniffer's credentials. Return None if the token is unknown, used or expired."""
    backend.redis.ping()  # A request that cannot succeed must not consume the token.
    with backend.database.begin() as connection:
        redeemed = sniffers.redeem_join_token(connection, secret, time.time())
        if redeemed is None:
            return None
        site_id, sniffer_id = redeemed
        site = load_site(connection, site_id)
        _invalidate_credentials(connection, site, sniffer_id)
        created = sniffers.create_credentials(connection, site.id, sniffer_id)
    sync_logins(backend, site)
    redis_user = get_user_name(site.id, created.token_id)
    return IssuedCredentials(site.id, sniffer_id, created.token, redis_user, created.redis_password)


def revoke_sniffer(backend: Backend, site: StoredSite, sniffer_id: str) -> None:
    with backend.database.begin() as connection:
        had_credentials = _invalidate_credentials(connection, site, sniffer_id)
        if not had_credentials and sniffer_id not in site.plan.sniffer_ids:
            raise NotFoundError(f"the site has no sniffer {sniffer_id!r}")
    sync_logins(backend, site)


def _invalidate_credentials(connection: sa.Connection, site: StoredSite, sniffer_id: str) -> bool:
    """Return whether it had credentials. If so, renew the keys that it may have prefetched."""
    if not sniffers.delete_credentials(connection, site, sniffer_id):
        return False
    renew_later_keys(connection, site.key, time.time())
    return True
