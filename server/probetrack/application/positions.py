"""Query the positions of a site, a device or a visit."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl
import shapely

from probetrack.application.enrolment import resolve_device_numbers
from probetrack.common.errors import NotFoundError
from probetrack.common.identifiers import parse_visit_id
from probetrack.connections import Backend
from probetrack.site.plan import Site
from probetrack.store import positions
from probetrack.store.bursts import load_visit_history
from probetrack.store.positions import Cursor
from probetrack.store.refined import merge_refined_positions
from probetrack.store.sites import StoredSite
from probetrack.stream.enrolled import read_enrolled_readings

EXPORT_PAGE_ROWS = 20_000
# A more recent reading may still be in the pipeline, so its lack of a position means nothing.
PROCESSING_DELAY_S = 5
_NO_READINGS_REASON = (
    "No sniffer has heard it. Check that its Wi-Fi is on, and that its address is not random."
)
_NO_POSITION_REASON = (
    "It is heard, but no position is kept: it seems to be outside or in a private zone, or the"
    " sniffers that hear it have no position."
)


@dataclass(frozen=True)
class PositionQuery:
    """The positions before `end`, of `visits` or, if that is None, of the whole site."""

    backend: Backend
    site_key: int
    end: float
    visits: list[int] | None
    use_refined: bool

    def fetch_page(self, start: Cursor, limit: int) -> tuple[pl.DataFrame, Cursor | None]:
        """Return up to `limit` rows in time order, and the cursor of the next page."""
        with self.backend.database.connect() as connection:
            page, next_cursor = positions.load_page(
                connection, self.site_key, start, self.end, limit, self.visits
            )
            if self.use_refined:
                page = merge_refined_positions(connection, self.site_key, page)
        return page, next_cursor

    def iterate_pages(self, start: Cursor | None) -> Iterator[pl.DataFrame]:
        """Yield every page. No connection is held between pages, so a slow client holds none."""
        while start is not None:
            page, start = self.fetch_page(start, EXPORT_PAGE_ROWS)
            yield page


class PositionEvidence(NamedTuple):
    position: dict[str, Any] | None
    reason: str | None  # why there is no position, or no newer one
    measurements: list[dict[str, Any]]  # each has `sniffer`, `rssi` and `readings`


def resolve_visits(backend: Backend, site: StoredSite, name: str) -> list[int]:
    """Return the visits of a visit id, a pseudonym or an enrolled name, oldest first."""
    with backend.database.begin() as connection:
        visit = parse_visit_id(name)
        if visit is not None and positions.filter_stored_visits(connection, site.key, [visit]):
            return [visit]
        devices = resolve_device_numbers(connection, site, name, time.time())
        if not (visits := positions.find_device_visits(connection, site.key, devices)):
            raise NotFoundError(f"no position is stored for {name!r}")
        return visits


def find_latest_position(backend: Backend, site: StoredSite, name: str) -> dict[str, Any]:
    visits = resolve_visits(backend, site, name)
    with backend.database.connect() as connection:
        newest = positions.load_newest_position(connection, site.key, visits)
    if newest.is_empty():  # Its rows await a zone erasure.
        raise NotFoundError(f"no position is stored for {name!r}")
    return newest.row(0, named=True)


def explain_latest_position(backend: Backend, site: StoredSite, name: str) -> PositionEvidence:
    """Return the newest position of `name` and its measurements, or why it has none."""
    reading_times = read_enrolled_readings(backend.redis, site, name, 0, math.inf)["time"]
    try:
        position = find_latest_position(backend, site, name)
    except NotFoundError:
        reason = _NO_POSITION_REASON if len(reading_times) else _NO_READINGS_REASON
        return PositionEvidence(None, reason, [])
    visit = parse_visit_id(position["visit"]) or 0
    with backend.database.connect() as connection:
        bursts = load_visit_history(connection, site, [visit], position["time"], limit=1).bursts
    measurements = [
        {
            "sniffer": site.plan.sniffer_ids[measurement["sniffer"]],
            "rssi": round(float(measurement["rssi"]), 1),
            "readings": int(measurement["readings"]),
        }
        for measurement in bursts.measurements
    ]
    is_processed = reading_times < time.time() - PROCESSING_DELAY_S
    is_outdated = (is_processed & (reading_times > position["time"])).any()
    return PositionEvidence(position, _NO_POSITION_REASON if is_outdated else None, measurements)


def filter_by_area(
    plan: Site, table: pl.DataFrame, floor_id: str | None, zone_id: str | None
) -> pl.DataFrame:
    """Return the positions in `table` that are on the floor and in the zone, where given."""
    if floor_id is not None:
        if floor_id not in plan.floor_ids:
            raise NotFoundError(f"there is no floor {floor_id!r}")
        table = table.filter(floor=floor_id)
    if zone_id is not None:
        zone = next((zone for zone in plan.zones if zone.id == zone_id), None)
        if zone is None:
            raise NotFoundError(f"there is no zone {zone_id!r}")
        table = table.filter(floor=zone.floor)
        x_m, y_m = table["x"].to_numpy(), table["y"].to_numpy()
        table = table.filter(shapely.contains_xy(shapely.Polygon(zone.polygon), x_m, y_m))
    return table
