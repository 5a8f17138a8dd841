"""Enrolled and excluded devices, zone erasures, the audit log and the entrance notice."""

from typing import Annotated, Self

from fastapi import APIRouter, Body, Query
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field, model_validator

from probetrack.analytics.categories import Category
from probetrack.api.auth import ADMIN, VIEWER, Admin
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.responses import Page
from probetrack.api.uploads import write_temporary_file
from probetrack.application.enrolment import submit_enrolments, withdraw_enrolment
from probetrack.common.errors import InputError
from probetrack.files.enrolments import (
    INVALID_ADDRESS_REASON,
    RESERVED_NAME_REASON,
    is_reserved_name,
    read_enrolments,
)
from probetrack.site.notice import render_entrance_notice
from probetrack.site.plan import Site
from probetrack.site.strict_model import Name
from probetrack.store import audit, enrolled, zone_erasures
from probetrack_sniffer.protocol.pseudonyms import parse_address

router = APIRouter(prefix=SITE_PREFIX, tags=["privacy"])


class Address(BaseModel):
    # In the body, since proxies log URLs.
    address: str = Field(max_length=100, examples=["00:00:5e:00:53:01"])

    def to_bytes(self) -> bytes:
        if (address := parse_address(self.address)) is None:
            raise InputError(f"address: {INVALID_ADDRESS_REASON}")
        return address


class Enrolment(Address):
    name: Name | None = None
    category: Category | None = Field(
        default=None, description="Default: asset. An excluded address has none."
    )
    excluded: bool = False

    @model_validator(mode="after")
    def _validate_name(self) -> Self:
        if self.excluded == (self.name is not None):
            raise ValueError("give either a name or excluded: true")
        if self.name is not None and is_reserved_name(self.name):
            raise ValueError(f"name: it {RESERVED_NAME_REASON}")
        if self.excluded and self.category is not None:
            raise ValueError("category: an excluded address has none")
        return self


class ProposedPlan(BaseModel):
    plan: Site


class ErasurePreview(BaseModel):
    zones: list[str] = Field(description="The ids of the zones that cover newly private area")


class ZoneErasure(ErasurePreview):
    revision: int = Field(description="The site's revision that caused it")
    position_count: int = Field(description="How many live positions it has erased so far")
    finished: bool


class AuditEntry(BaseModel):
    time: float
    token_id: int
    who: str
    action: str
    subject: str | None


@router.get("/enrolled", dependencies=[ADMIN])
def list_enrolled(backend: CurrentBackend, site: CurrentSite) -> Page[Enrolment]:
    with backend.database.connect() as connection:
        entries = enrolled.list_enrolments(connection, site.key)
    return Page(items=[_to_response(entry) for entry in entries])


@router.post("/enrolled", name="enrol")
def enrol_address(
    admin: Admin, backend: CurrentBackend, site: CurrentSite, body: Enrolment
) -> Enrolment:
    """Name an address, or exclude it, which erases today's data and all under its name."""
    entry = enrolled.Enrolment(body.to_bytes(), body.name, body.category or Category.ASSET)
    submit_enrolments(backend, site, admin, [entry])
    return _to_response(entry)


@router.post("/enrolled/upload")
def upload_enrolments(
    admin: Admin,
    backend: CurrentBackend,
    site: CurrentSite,
    body: Annotated[bytes, Body(media_type="text/csv")],
    category: Annotated[Category, Query(description="For rows with none")] = Category.ASSET,
) -> dict[str, int]:
    """Enrol the rows of a CSV file (`address`, `name`, optional `category`), all or none."""
    with write_temporary_file(body) as path:
        entries = [enrolled.Enrolment(*row) for row in read_enrolments(path, category)]
    submit_enrolments(backend, site, admin, entries)
    return {"enrolled": len(entries)}


@router.post("/enrolled/remove", status_code=204, name="unenrol")
def unenrol_address(
    admin: Admin, backend: CurrentBackend, site: CurrentSite, body: Address
) -> None:
    """Treat an address like any other again. All that is stored under its name is erased."""
    withdraw_enrolment(backend, site, admin, body.to_bytes())


@router.get("/zone-erasures", dependencies=[ADMIN])
def list_zone_erasures(backend: CurrentBackend, site: CurrentSite) -> Page[ZoneErasure]:
    """The erasures that making zones private has caused, oldest first."""
    with backend.database.connect() as connection:
        erasures = zone_erasures.list_zone_erasures(connection, site.key, include_finished=True)
    return Page(
        items=[ZoneErasure.model_validate(erasure, from_attributes=True) for erasure in erasures]
    )


@router.post("/zone-erasures/preview", dependencies=[ADMIN])
def preview_zone_erasure(site: CurrentSite, change: ProposedPlan) -> ErasurePreview:
    """The zones whose earlier positions saving this plan would erase. It changes nothing."""
    return ErasurePreview(zones=zone_erasures.find_newly_private_zones(site.plan, change.plan))


@router.get("/audit", dependencies=[ADMIN])
def read_audit_log(
    backend: CurrentBackend,
    site: CurrentSite,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 100,
    cursor: Annotated[int | None, Query(ge=0, lt=2**53)] = None,
) -> Page[AuditEntry]:
    """Who looked at single devices, newest first."""
    with backend.database.connect() as connection:
        entries = audit.load_entries(connection, site.key, cursor, limit + 1)
    next_cursor = str(entries[limit - 1]["id"]) if len(entries) > limit else None
    return Page(items=[AuditEntry(**entry) for entry in entries[:limit]], next=next_cursor)


@router.get("/notice", dependencies=[VIEWER], response_class=PlainTextResponse)
def read_notice(site: CurrentSite) -> str:
    """A notice for the entrance, from the site's present settings."""
    return render_entrance_notice(site.plan)


def _to_response(entry: enrolled.Enrolment) -> Enrolment:
    if entry.name is None:
        return Enrolment(address=entry.address.hex(":"), excluded=True)
    return Enrolment(address=entry.address.hex(":"), name=entry.name, category=entry.category)
