"""A process's connections to Postgres and Redis."""

from dataclasses import dataclass
from typing import Any, cast
from urllib.parse import urlsplit

import psycopg
import redis
import sqlalchemy as sa

from probetrack.common.errors import ServiceError
from probetrack.config import Settings
from probetrack.service_directories import get_embedded_database_url, get_embedded_redis_url

# Errors raised while a service is unreachable, out of memory or restarting. Callers retry them.
TRANSIENT_ERRORS = (
    redis.RedisError,
    redis.exceptions.RedisClusterException,
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.InternalError,
    sa.exc.TimeoutError,
    psycopg.OperationalError,
    psycopg.InternalError,
)
# redis-py types every reply as a union of the synchronous and asynchronous forms.
Redis = Any


@dataclass(frozen=True)
class Backend:
    settings: Settings
    database: sa.Engine
    redis: Redis

    def close(self) -> None:
        self.database.dispose()
        self.redis.close()


def connect_backend(settings: Settings, process_name: str = "probetrack") -> Backend:
    """Connect to Postgres and Redis, or raise a ServiceError that names the unreachable one."""
    return Backend(settings, connect_database(settings, process_name), connect_redis(settings))


def connect_database(settings: Settings, process_name: str = "probetrack") -> sa.Engine:
    try:
        url = sa.make_url(settings.database_url or get_embedded_database_url(settings.data_dir))
    except sa.exc.ArgumentError, ValueError:
        url = None
    if url is None or not url.drivername.startswith("postgres"):
        raise ServiceError("PROBETRACK_DATABASE_URL must look like postgresql://USER@HOST/DATABASE")
    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        pool_size=8,
        max_overflow=16,
        hide_parameters=True,  # Parameters include devices and token hashes.
        connect_args={"connect_timeout": 5, "application_name": process_name},
    )
    try:
        engine.connect().close()
    except sa.exc.DBAPIError as error:
        endpoint = f"{url.host}:{url.port or 5432}" if url.host else settings.data_dir
        cause = str(error.orig).splitlines()[0].rpartition("failed: ")[2]
        raise ServiceError(f"cannot reach Postgres at {endpoint}: {cause}") from None
    return engine


def connect_redis(settings: Settings) -> Redis:
    url = settings.redis_url or get_embedded_redis_url(settings.data_dir)
    timeouts: dict[str, Any] = {"socket_timeout": 10, "socket_connect_timeout": 5}
    try:
        client = cast(Redis, redis.Redis.from_url(url, **timeouts))
        if client.info("cluster").get("cluster_enabled"):
            return redis.RedisCluster.from_url(url, **timeouts)
    except ValueError:
        raise ServiceError("PROBETRACK_REDIS_URL must look like redis://HOST:PORT") from None
    except TRANSIENT_ERRORS as error:
        endpoint = urlsplit(url).netloc.rpartition("@")[2] or settings.data_dir
        cause = str(error).rstrip(".").rpartition(". ")[2]
        raise ServiceError(f"cannot reach Redis at {endpoint}: {cause}") from None
    return client
