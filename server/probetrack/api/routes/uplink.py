"""The routes that a sniffer's token may use: fetch its site's keys, and write its stream."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Body, Response
from pydantic import BaseModel, Field

from probetrack.api.auth import SNIFFER, Sniffer
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.application.uplink import ingest_batches, list_sniffer_keys
from probetrack.connections import TRANSIENT_ERRORS
from probetrack.network import NetworkSettings
from probetrack.stream.entries import read_redis_time
from probetrack.stream.logins import get_redis_endpoint, has_login

router = APIRouter(prefix=SITE_PREFIX, tags=["sniffers"], dependencies=[SNIFFER])


class Key(BaseModel):
    start: float
    end: float
    key: str = Field(description="32 bytes, in hex")
    enrolled: list[str] = Field(description="Enrolled devices' pseudonyms under this key")


class RedisAddress(BaseModel):
    host: str | None = Field(description="Null: the API's host")
    port: int
    tls: bool
    database: int


class SnifferConfig(BaseModel):
    keys: list[Key]
    channel: int
    redis: RedisAddress | None = Field(description="Null: send batches through the API")


class Receipt(BaseModel):
    time: float = Field(description="By Redis's clock, which readings are timed by")


@router.get("/keys")
def read_keys(
    backend: CurrentBackend, site: CurrentSite, token: Sniffer, response: Response
) -> SnifferConfig:
    """Today's key and the next three days', with the channel and where to send."""
    response.headers["Cache-Control"] = "no-store"
    keys = [
        Key.model_validate(key, from_attributes=True) for key in list_sniffer_keys(backend, site)
    ]
    endpoint = None
    with suppress(*TRANSIENT_ERRORS):  # With keys, a sniffer can spool until Redis is back.
        if has_login(backend.redis, site.id, token.id):
            endpoint = get_redis_endpoint(backend, NetworkSettings.from_environment())
    redis = RedisAddress(**endpoint._asdict()) if endpoint else None
    return SnifferConfig(keys=keys, channel=site.plan.channel, redis=redis)


@router.post("/batches")
def add_batches(
    backend: CurrentBackend,
    site: str,
    token: Sniffer,
    body: Annotated[bytes, Body(media_type="application/octet-stream")] = b"",
) -> Receipt:
    """Append packed batches, each after its 4-byte length. An empty body only requests the time."""
    ingest_batches(backend, site, token.name, body)
    return Receipt(time=read_redis_time(backend.redis))
