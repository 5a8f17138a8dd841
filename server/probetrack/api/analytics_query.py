"""The parameters and the response format that the analytics routes share."""

import io
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import polars as pl
from fastapi import Depends, Query, Request, Response

from probetrack.analytics.areas import find_area
from probetrack.api.dependencies import CurrentBackend, CurrentSite, TimeRange
from probetrack.api.privacy_policy import CurrentPolicy
from probetrack.api.responses import build_csv_download
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.application.analytics_reports import Report

ResponseFormat = Literal["json", "csv"]
Interval = Annotated[
    Literal["auto", "5m", "15m", "1h", "1d", "1w", "all"],
    Query(description="Hours, days and weeks are local. `all` is the whole range."),
]
SubareaKind = Annotated[
    Literal["floor", "zone"] | None, Query(description="Group the result by floor or by zone")
]


class AnalyticsRequest(NamedTuple):
    query: AnalyticsQuery
    response_format: ResponseFormat

    def build_response(self, file_stem: str, report: Report) -> Response:
        return build_table_response(file_stem, self.response_format, report.table, report.metadata)


def _open_analytics_request(
    request: Request,
    policy: CurrentPolicy,
    backend: CurrentBackend,
    site: CurrentSite,
    time_range: TimeRange,
    floor: str | None = None,
    zone: str | None = None,
    format: ResponseFormat = "json",
) -> Iterator[AnalyticsRequest]:
    area = find_area(site.plan, floor, zone)
    # The query has its own defaults for a missing bound.
    start = time_range.start if request.query_params.get("from") else None
    end = time_range.end if request.query_params.get("to") else None
    with backend.database.connect() as connection:
        yield AnalyticsRequest(AnalyticsQuery(connection, site, policy, area, start, end), format)


# The connection returns to the pool before the response is sent, so a slow client holds none.
CurrentAnalyticsRequest = Annotated[
    AnalyticsRequest, Depends(_open_analytics_request, scope="function")
]


def build_table_response(
    file_stem: str,
    response_format: ResponseFormat,
    table: pl.DataFrame,
    metadata: Mapping[str, Any],
) -> Response:
    """Return `table` as a CSV download, or as the `items` of a JSON page with `metadata`."""
    if response_format == "csv":
        return build_csv_download([table], f"{file_stem}.csv")
    body = io.BytesIO()
    body.write(b'{"items":')
    table.write_json(body)
    remaining_members = json.dumps({"next": None, **metadata}).removeprefix("{")
    body.write(f",{remaining_members}".encode())
    return Response(body.getbuffer(), media_type="application/json")
