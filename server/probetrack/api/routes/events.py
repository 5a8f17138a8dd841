"""A site's zone entry, zone exit and capacity events."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field

from probetrack.api.auth import Viewer
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite, TimeRange
from probetrack.api.privacy_policy import CurrentPolicy
from probetrack.api.responses import Page, build_json_page
from probetrack.application.events import list_site_events
from probetrack.store.events import EventKind

router = APIRouter(prefix=SITE_PREFIX, tags=["events"])


class Event(BaseModel):
    id: int
    time: float
    event: EventKind
    zone: str | None = Field(description="Null for the site as a whole")
    device: str | None = Field(description="An enrolled device's name")
    visit: str | None
    people: float | None
    capacity: int | None


@router.get("/events", response_model=Page[Event])
def list_events(
    token: Viewer,
    policy: CurrentPolicy,
    backend: CurrentBackend,
    site: CurrentSite,
    time_range: TimeRange,
    zone: Annotated[str | None, Query(max_length=200)] = None,
    device: Annotated[str | None, Query(max_length=200)] = None,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 100,
    cursor: Annotated[int | None, Query(ge=0, lt=2**53)] = None,
) -> Response:
    """Newest first. A viewer gets only those about capacity."""
    if device is not None and not policy.shows_devices:
        raise HTTPException(403, "this needs the operator role")
    with backend.database.begin() as connection:
        table = list_site_events(
            connection,
            site,
            token,
            policy,
            time_range=time_range,
            zone_id=zone,
            device_name=device,
            before_id=cursor,
            limit=limit + 1,
        )
    next_cursor = str(table["id"][limit - 1]) if len(table) > limit else None
    return build_json_page(table.head(limit), next_cursor)
