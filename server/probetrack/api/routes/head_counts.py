"""Head counts: ground-truth occupancy, to which the occupancy models are fitted."""

import time
from typing import Annotated

from fastapi import APIRouter, Body, Path, Query, Response
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from probetrack.analytics.areas import find_area
from probetrack.analytics.periods import WINDOW_S
from probetrack.api.analytics_query import ResponseFormat, build_table_response
from probetrack.api.auth import OPERATOR
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite, TimeRange
from probetrack.api.uploads import write_temporary_file
from probetrack.application import head_counts
from probetrack.common.errors import InputError
from probetrack.common.timestamps import TimestampError, parse_timestamp
from probetrack.files.head_counts import (
    MAX_HEAD_COUNTS,
    MAX_PEOPLE,
    MAX_TIMESTAMP_S,
    read_head_counts,
)

router = APIRouter(prefix=f"{SITE_PREFIX}/headcounts", tags=["analytics"], dependencies=[OPERATOR])

_TimestampText = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]
_Confirm = Annotated[
    bool, Query(description="Accept a count that is far from the estimate. Default: status 409.")
]


class NewHeadCount(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    people: float = Field(ge=0, le=MAX_PEOPLE, description="The mean over the five minutes")
    zone: str | None = Field(default=None, description="Default: the whole site")
    time: float | _TimestampText | None = Field(
        default=None, description="When the five minutes began. Default: five minutes ago."
    )

    def resolve_timestamp(self, timezone: str) -> float:
        """Return `time` in Unix seconds. A time with no offset is local to `timezone`."""
        start = time.time() - WINDOW_S if self.time is None else self.time
        if isinstance(start, str):
            try:
                start = parse_timestamp(start, timezone, allow_clock_change=True)
            except TimestampError as error:
                raise InputError(f"time: {str(start)[:40]!r} {error}") from None
        if not 0 <= start < MAX_TIMESTAMP_S:
            raise InputError("time: out of range; give Unix seconds or ISO 8601")
        return start


@router.get("")
def list_head_counts(
    backend: CurrentBackend,
    site: CurrentSite,
    time_range: TimeRange,
    format: ResponseFormat = "json",
    limit: Annotated[int, Query(ge=1, le=MAX_HEAD_COUNTS)] = head_counts.MAX_FITTED_HEAD_COUNTS,
    cursor: Annotated[int, Query(ge=0, le=2**31)] = 0,
) -> Response:
    """Head counts, newest first, each with the estimate for its five minutes."""
    with backend.database.connect() as connection:
        table, basis = head_counts.list_head_counts(connection, site, time_range, limit + 1, cursor)
    next_cursor = str(cursor + limit) if len(table) > limit else None
    metadata = {"next": next_cursor, "basis": basis}
    return build_table_response("headcounts", format, table.head(limit), metadata)


@router.post("", status_code=201)
def add_head_count(
    backend: CurrentBackend,
    site: CurrentSite,
    head_count: NewHeadCount,
    *,
    confirm: _Confirm = False,
) -> dict[str, object]:
    """Add a head count. It replaces one for the same time and zone."""
    area = find_area(site.plan, None, head_count.zone)
    timestamp = head_count.resolve_timestamp(site.plan.timezone)
    with backend.database.begin() as connection:
        return head_counts.add_head_count(
            connection, site, timestamp, head_count.people, area.zone, is_confirmed=confirm
        )


@router.post("/upload")
def upload_head_counts(
    backend: CurrentBackend,
    site: CurrentSite,
    body: Annotated[bytes, Body(media_type="text/csv")],
    *,
    confirm: _Confirm = False,
) -> dict[str, int]:
    """Add the head counts of a CSV file (`time`, `people`, optional `zone`), all or none."""
    with write_temporary_file(body) as path:
        counts = read_head_counts(path, site.plan.timezone, [zone.id for zone in site.plan.zones])
    with backend.database.begin() as connection:
        head_count_ids = head_counts.add_head_counts(connection, site, counts, is_confirmed=confirm)
    return {"added": len(head_count_ids)}


@router.delete("/{number}", status_code=204)
def delete_head_count(
    backend: CurrentBackend, site: CurrentSite, number: Annotated[int, Path(ge=0, le=2**62)]
) -> None:
    with backend.database.begin() as connection:
        head_counts.delete_head_count(connection, site, number)
