"""Sniffers' Redis users. Postgres is the source of truth, and Redis is synchronised with it."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

import redis.exceptions

from probetrack.connections import Backend, Redis
from probetrack.network import NetworkSettings, is_loopback
from probetrack.store.sites import StoredSite, lock_site
from probetrack.store.sniffers import RedisLogin, list_logins
from probetrack.stream.keys import get_readings_key

_ALLOWED_COMMANDS = ("+xadd", "+multi", "+exec", "+discard", "+time", "+ping", "+select")


class RedisEndpoint(NamedTuple):
    host: str | None  # None means the API's host
    port: int
    tls: bool
    database: int


def get_user_name(site_id: str, token_id: int | str) -> str:
    return f"probetrack:{site_id}:{token_id}"


def sync_logins(backend: Backend, site: StoredSite) -> None:
    """Create the users that a restart of Redis has lost, and delete those that were revoked."""
    with backend.database.begin() as connection:
        existing_users = _list_users(backend.redis, site.id)
        if (
            existing_users is None
            or existing_users
            == _index_by_user_name(site.id, list_logins(connection, site.id)).keys()
        ):
            return
        # The lock keeps a concurrent call from applying an older list.
        lock_site(connection, site.key)
        expected_logins = _index_by_user_name(site.id, list_logins(connection, site.id))
        existing_users = _list_users(backend.redis, site.id) or set()
        for name in existing_users - expected_logins.keys():
            backend.redis.execute_command("ACL DELUSER", name)
        for name in expected_logins.keys() - existing_users:
            key_pattern = _escape_key_pattern(
                get_readings_key(site.id, expected_logins[name].sniffer)
            )
            rules = [
                "reset",
                "on",
                f"#{expected_logins[name].password_hash.hex()}",
                f"~{key_pattern}",
            ]
            try:
                backend.redis.execute_command("ACL SETUSER", name, *rules, *_ALLOWED_COMMANDS)
            except redis.exceptions.ResponseError:  # Its sniffers then go through the API.
                return


def revoke_site_logins(client: Redis, site_id: str) -> None:
    for name in _list_users(client, site_id) or ():
        client.execute_command("ACL DELUSER", name)


def has_login(client: Redis, site_id: str, token_id: int) -> bool:
    return get_user_name(site_id, token_id) in (_list_users(client, site_id) or ())


def get_redis_endpoint(backend: Backend, exposure: NetworkSettings) -> RedisEndpoint | None:
    """Return where sniffers reach Redis, or None if they cannot."""
    if url := exposure.sniffer_redis_url or backend.settings.redis_url:
        parts = urlsplit(url)
        if parts.scheme not in ("redis", "rediss"):
            return None
        host = None if is_loopback(parts.hostname or "localhost") else parts.hostname
        database = backend.redis.get_connection_kwargs().get("db") or 0
        return RedisEndpoint(host, parts.port or 6379, parts.scheme == "rediss", int(database))
    ports = backend.redis.config_get("port", "tls-port")
    port, tls_port = int(ports["port"]), int(ports["tls-port"])
    return RedisEndpoint(None, tls_port or port, bool(tls_port), 0) if port or tls_port else None


def _index_by_user_name(site_id: str, logins: list[RedisLogin]) -> dict[str, RedisLogin]:
    return {get_user_name(site_id, login.token_id): login for login in logins}


def _list_users(client: Redis, site_id: str) -> set[str] | None:
    """Return None for a cluster, or if ACL commands are forbidden, as on many hosted services."""
    if isinstance(client, redis.RedisCluster):
        return None
    try:
        names = client.acl_users()
    except redis.exceptions.ResponseError:
        return None
    return {name for name in names if name.startswith(get_user_name(site_id, ""))}


def _escape_key_pattern(key: str) -> str:
    """Return an ACL pattern for `key`. A space is not allowed, so a class replaces it."""
    return re.sub(r"[\\*?\[\]]", r"\\\g<0>", key).replace(" ", "[^!-~]")
