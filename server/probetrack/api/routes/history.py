"""Recompute or delete a time range of a site's history."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from probetrack.api.auth import ADMIN, Admin
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite, TimeRange
from probetrack.application.history import delete_time_range, request_reprocessing
from probetrack.store.recomputations import REPROCESS, load_remaining_days
from probetrack.store.refined import count_tasks

router = APIRouter(prefix=SITE_PREFIX, tags=["history"], dependencies=[ADMIN])


class ReprocessingPlan(BaseModel):
    queued_days: int
    kept_days: int = Field(description="Days whose figures stay, because readings are missing")
    reason: str | None = Field(description="Why readings are missing")


class ReprocessingProgress(BaseModel):
    remaining_days: float = Field(description="0 once all positions and figures are replaced")
    refining: bool = Field(description="Whether some of the new visits still wait to be refined")


@router.post("/reprocess", status_code=202)
def start_reprocessing(
    backend: CurrentBackend, site: CurrentSite, time_range: TimeRange
) -> ReprocessingPlan:
    """Recompute positions and analytics with the current plan, model and enrolments."""
    with backend.database.begin() as connection:
        return ReprocessingPlan(**request_reprocessing(connection, site, *time_range)._asdict())


@router.get("/reprocess")
def read_reprocessing(backend: CurrentBackend, site: CurrentSite) -> ReprocessingProgress:
    with backend.database.connect() as connection:
        return ReprocessingProgress(
            remaining_days=load_remaining_days(connection, site.key, REPROCESS),
            refining=count_tasks(connection, site.key, REPROCESS) > 0,
        )


# The bounds are declared again to make them required: TimeRange defaults to all time.
@router.delete("/history", status_code=204)
def delete_history(
    backend: CurrentBackend,
    site: CurrentSite,
    time_range: TimeRange,
    admin: Admin,
    _start: Annotated[str, Query(alias="from", min_length=1)],
    _end: Annotated[str, Query(alias="to", min_length=1)],
) -> None:
    """Delete the readings, positions, events and analytics of whole local hours."""
    delete_time_range(backend, site, admin, *time_range)
