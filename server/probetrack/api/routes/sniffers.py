"""Sniffers' health."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.privacy_policy import CurrentPolicy
from probetrack.api.responses import Page
from probetrack.application.sniffer_health import (
    HealthState,
    SnifferReport,
    compute_lag_s,
    load_sniffer_reports,
)
from probetrack.stream.status import get_clock_offset_s

_VIEWER_FIELDS = {"id", "state", "fix", "joined"}

router = APIRouter(prefix=SITE_PREFIX, tags=["sniffers"])


class SnifferHealth(BaseModel):
    """The fields after `joined` reveal exact activity, and are null for viewers."""

    id: str
    state: HealthState
    fix: str | None = Field(description="What is likely wrong and what to do, even when healthy")
    joined: bool = Field(description="Whether it has credentials of its own")
    last_seen: float | None
    last_reading: float | None = Field(description="When its last accepted reading arrived")
    lag_s: float | None
    clock_offset_s: float | None = Field(
        description="How far its clock is ahead. Its readings' times are corrected by this."
    )
    readings: int | None = Field(description="How many were accepted")
    skipped: dict[str, int] | None = Field(description="Readings and batches left out, by cause")
    status: dict[str, Any] | None = Field(description="The agent's own last report")


@router.get("/sniffers")
def list_sniffers(
    policy: CurrentPolicy, backend: CurrentBackend, site: CurrentSite
) -> Page[SnifferHealth]:
    """Each of the site's sniffers, and any other that has credentials or writes to its streams."""
    items = [_to_sniffer_health(report) for report in load_sniffer_reports(backend, site)]
    return Page(items=[policy.redact_fields(item, _VIEWER_FIELDS) for item in items])


def _to_sniffer_health(report: SnifferReport) -> SnifferHealth:
    sniffer = report.state
    counts = dict(sniffer["counts"]) if sniffer else {}
    accepted_count = counts.pop("accepted", 0)
    return SnifferHealth(
        id=report.id,
        state=report.diagnosis.state,
        fix=report.diagnosis.fix,
        joined=report.has_joined,
        last_seen=sniffer["arrival"] if sniffer else None,
        last_reading=sniffer["last"].get("accepted") if sniffer else None,
        lag_s=compute_lag_s(sniffer) if sniffer else None,
        clock_offset_s=get_clock_offset_s(sniffer) if sniffer else None,
        readings=accepted_count,
        skipped=counts,
        status=sniffer["status"] if sniffer else {},
    )
