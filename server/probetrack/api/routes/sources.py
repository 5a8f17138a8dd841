"""Other systems as input. Each authenticates with its own secret instead of a token."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from probetrack.api.auth import ADMIN
from probetrack.api.dependencies import (
    API_PREFIX,
    SITE_PREFIX,
    CurrentBackend,
    CurrentSite,
    PublicUrl,
)
from probetrack.api.responses import Page
from probetrack.common.errors import InputError, NotFoundError
from probetrack.connections import Backend
from probetrack.site.strict_model import Name
from probetrack.sources import find3, meraki
from probetrack.store import sources
from probetrack.store.sites import StoredSite, load_site
from probetrack.store.sources import Source, SourceKind
from probetrack.store.tokens import hash_secret
from probetrack.stream.status import MAX_DELAY_S

router = APIRouter(tags=["sources"])

FIND3_PATH = f"{API_PREFIX}/sources/find3"
MERAKI_PATH = f"{API_PREFIX}/sources/meraki"
_JSON_BODY: dict[str, Any] = {
    "requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}
}


class SourceRequest(BaseModel):
    name: Name
    kind: SourceKind
    delay_s: float | None = Field(
        default=None,
        ge=5,
        le=MAX_DELAY_S,
        description="How late its readings come; the site runs this far behind."
        f" Default: {find3.DEFAULT_DELAY_S:.0f} for find3, {meraki.DEFAULT_DELAY_S:.0f} for Meraki",
    )
    validator: str | None = Field(
        default=None, pattern=r"^[A-Za-z0-9_-]{1,200}$", description="From Meraki's dashboard"
    )


class SourceInfo(BaseModel):
    name: str
    kind: SourceKind
    delay_s: float


class NewSource(SourceInfo):
    url: str
    secret: str = Field(description="Shown only this once")
    instructions: str


class Receipt(BaseModel):
    success: bool = True
    message: str


@router.get(f"{SITE_PREFIX}/sources", dependencies=[ADMIN])
def list_sources(backend: CurrentBackend, site: CurrentSite) -> Page[SourceInfo]:
    with backend.database.connect() as connection:
        stored_sources = sources.list_sources(connection, site.key)
    return Page(
        items=[SourceInfo.model_validate(source, from_attributes=True) for source in stored_sources]
    )


@router.post(f"{SITE_PREFIX}/sources", dependencies=[ADMIN], status_code=201)
def add_source(
    backend: CurrentBackend, site: CurrentSite, body: SourceRequest, public_url: PublicUrl
) -> NewSource:
    name, kind, is_meraki = body.name, body.kind, body.kind == "meraki"
    if is_meraki and body.validator is None:
        raise InputError("validator: copy it from the Scanning API settings of Meraki's dashboard")
    delay_s = body.delay_s or (meraki.DEFAULT_DELAY_S if is_meraki else find3.DEFAULT_DELAY_S)
    with backend.database.begin() as connection:
        handle, secret = sources.create_source(
            connection, site.key, name, kind, delay_s=delay_s, validator=body.validator
        )
    if is_meraki:
        url = f"{public_url}{MERAKI_PATH}/{handle}"
        instructions = (
            f"In Meraki's dashboard, add the post URL {url} with the secret {secret}, V3, WiFi."
        )
    else:
        url = f"{public_url}{FIND3_PATH}/{secret}"
        instructions = (
            f"On each scanner, run: find3-cli-scanner -i wlan1 -passive -forever -server {url}"
            f" -family {site.id} -device SNIFFER"
        )
    return NewSource(
        name=name, kind=kind, delay_s=delay_s, url=url, secret=secret, instructions=instructions
    )


@router.delete(f"{SITE_PREFIX}/sources/{{name:path}}", dependencies=[ADMIN], status_code=204)
def remove_source(backend: CurrentBackend, site: CurrentSite, name: str) -> None:
    with backend.database.begin() as connection:
        sources.delete_source(connection, site.key, name)


async def _read_body(request: Request) -> bytes:
    return await request.body()


RawBody = Annotated[bytes, Depends(_read_body)]


def _authenticate_find3(backend: CurrentBackend, secret: str) -> Source:
    with backend.database.connect() as connection:
        source = sources.find_source(connection, "find3", hash=hash_secret(secret))
    if source is None:
        raise HTTPException(403, "the URL's secret is not valid")
    return source


def _find_meraki_source(backend: CurrentBackend, handle: str) -> Source:
    with backend.database.connect() as connection:
        source = sources.find_source(connection, "meraki", handle=handle)
    if source is None:
        raise NotFoundError("there is no such source")
    return source


def _load_source_site(backend: Backend, source: Source) -> StoredSite:
    with backend.database.connect() as connection:
        return load_site(connection, source.site_id)


@router.post(f"{FIND3_PATH}/{{secret}}/passive", openapi_extra=_JSON_BODY)
def receive_find3(
    backend: CurrentBackend, source: Annotated[Source, Depends(_authenticate_find3)], body: RawBody
) -> Receipt:
    """Receive a passive scan from find3's scanner, which sends no credentials but its URL."""
    reading_count = find3.receive_scan(backend, _load_source_site(backend, source), source, body)
    return Receipt(message=f"took {reading_count} readings")


@router.get(f"{MERAKI_PATH}/{{handle}}", response_class=PlainTextResponse)
def validate_meraki(source: Annotated[Source, Depends(_find_meraki_source)]) -> str:
    """Return the validator, by which Meraki checks that the URL is its customer's."""
    return source.validator or ""


@router.post(f"{MERAKI_PATH}/{{handle}}", openapi_extra=_JSON_BODY)
def receive_meraki(
    backend: CurrentBackend, source: Annotated[Source, Depends(_find_meraki_source)], body: RawBody
) -> Receipt:
    """Receive a report of Meraki's Scanning API, version 3."""
    if not meraki.has_valid_secret(source, body):
        raise HTTPException(403, "the body is not JSON with the source's secret")
    reading_count = meraki.receive_report(backend, _load_source_site(backend, source), source, body)
    return Receipt(message=f"took {reading_count} readings")
