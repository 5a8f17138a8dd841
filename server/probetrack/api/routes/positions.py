"""Devices, tracks and positions."""

from dataclasses import dataclass
from typing import Annotated, Literal

import polars as pl
from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, Field

from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite, TimeRange
from probetrack.api.device_access import require_device_access
from probetrack.api.live.hub import CurrentHub
from probetrack.api.responses import Page, build_csv_download, build_json_page
from probetrack.application.positions import (
    PositionQuery,
    explain_latest_position,
    filter_by_area,
    find_latest_position,
    resolve_visits,
)
from probetrack.common.errors import InputError
from probetrack.connections import Backend
from probetrack.store.positions import Cursor
from probetrack.store.sites import StoredSite

router = APIRouter(prefix=SITE_PREFIX, tags=["positions"])

Limit = Annotated[int, Query(ge=1, le=100_000)]


@dataclass
class ListParameters:
    """The query parameters of a list of positions."""

    time_range: TimeRange
    refined: Annotated[bool, Query(description="Refined rows where there are any, else live")] = (
        False
    )
    format: Annotated[Literal["json", "csv"], Query(description="csv streams the whole range")] = (
        "json"
    )
    limit: Limit = 10_000
    cursor: str | None = None


class Position(BaseModel):
    time: float = Field(description="Unix seconds of the newest reading behind it")
    device: str
    x: float
    y: float
    floor: str
    accuracy: float = Field(description="The radius that holds the truth 90% of the time, metres")
    method: str
    visit: str


class Measurement(BaseModel):
    sniffer: str
    rssi: float
    readings: int


class Evidence(BaseModel):
    position: Position | None
    reason: str | None = Field(description="Why there is no position, or no newer one")
    heard: list[Measurement]


@router.get(
    "/devices", response_model=Page[Position], dependencies=[require_device_access("devices")]
)
def list_devices(
    hub: CurrentHub,
    site: CurrentSite,
    floor: str | None = None,
    zone: str | None = None,
    limit: Limit = 10_000,
    cursor: str = "",
) -> Response:
    """The newest position of each open visit."""
    table = hub.get_channel(site.id).get_open_visits().filter(pl.col("visit") >= cursor)
    table = filter_by_area(site.plan, table, floor, zone)
    return build_json_page(table.head(limit), table["visit"][limit] if len(table) > limit else None)


@router.get(
    "/devices/{device:path}/track",
    response_model=Page[Position],
    dependencies=[require_device_access("track")],
)
def read_track(
    backend: CurrentBackend,
    site: CurrentSite,
    device: str,
    parameters: Annotated[ListParameters, Depends()],
) -> Response:
    """The positions of a device's visits, or of one visit, oldest first."""
    return _build_response(backend, site, parameters, resolve_visits(backend, site, device))


@router.get("/devices/{device:path}/readings", dependencies=[require_device_access("readings")])
def read_evidence(backend: CurrentBackend, site: CurrentSite, device: str) -> Evidence:
    """Each sniffer's RSSI for a device's newest position, or the reason that it has none."""
    position, reason, measurements = explain_latest_position(backend, site, device)
    return Evidence.model_validate({"position": position, "reason": reason, "heard": measurements})


@router.get("/devices/{device:path}", dependencies=[require_device_access("device")])
def read_device(backend: CurrentBackend, site: CurrentSite, device: str) -> Position:
    """The newest position of a device or a visit."""
    return Position(**find_latest_position(backend, site, device))


@router.get(
    "/positions", response_model=Page[Position], dependencies=[require_device_access("positions")]
)
def list_positions(
    backend: CurrentBackend, site: CurrentSite, parameters: Annotated[ListParameters, Depends()]
) -> Response:
    """All positions in a range, oldest first."""
    return _build_response(backend, site, parameters, None)


def _build_response(
    backend: Backend, site: StoredSite, parameters: ListParameters, visits: list[int] | None
) -> Response:
    query = PositionQuery(backend, site.key, parameters.time_range.end, visits, parameters.refined)
    start = max(Cursor(parameters.time_range.start), _parse_cursor(parameters.cursor or "0_0"))
    if parameters.format == "csv":
        return build_csv_download(query.iterate_pages(start), "positions.csv")
    page, next_cursor = query.fetch_page(start, parameters.limit)
    return build_json_page(page, next_cursor and f"{next_cursor.time!r}_{next_cursor.skip}")


def _parse_cursor(text: str) -> Cursor:
    timestamp, _, skip_count = text.partition("_")
    try:
        return Cursor(float(timestamp), min(abs(int(skip_count)), 2**31))
    except ValueError:
        raise InputError(f"cursor: {text[:40]!r} is not a `next` value of this route") from None
