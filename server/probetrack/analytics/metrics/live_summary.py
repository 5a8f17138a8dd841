"""Live device counts and heat cells, aggregated so that they reveal no single device."""

from collections.abc import Collection
from typing import Any

import numpy as np
import polars as pl
import shapely

from probetrack.analytics.areas import WHOLE_SITE, Area
from probetrack.analytics.metrics.area_metrics import MIN_DISCLOSED_COUNT
from probetrack.site.plan import Site

# Most addresses are used once, so an older position is probably out of date.
MAX_POSITION_AGE_S = 120.0
_GRID_DIVISIONS = (32, 16, 8, 4)
_MIN_CELL_SIZE_M = 2.0


def build_live_summary(
    site: Site, open_visits: pl.DataFrame, now: float, suppressed_areas: Collection[Area] = ()
) -> dict[str, Any]:
    """Return rounded counts by site, floor and zone, and heat cells, from `open_visits`.

    `suppressed_areas` hold fewer than MIN_DISCLOSED_COUNT people. Their counts are None, because
    one phone's addresses would be counted as a group.
    """
    recent_visits = open_visits.filter(pl.col("time") > now - MAX_POSITION_AGE_S).select(
        "floor", "x", "y"
    )
    x_m, y_m = recent_visits["x"].to_numpy(), recent_visits["y"].to_numpy()
    masks_by_area = {WHOLE_SITE: np.ones(len(recent_visits), np.bool_)}
    masks_by_area |= {
        Area(floor): (recent_visits["floor"] == floor).to_numpy() for floor in site.floor_ids
    }
    for zone in site.zones:
        mask = masks_by_area[Area(zone.floor)].copy()
        mask[mask] = shapely.contains_xy(shapely.Polygon(zone.polygon), x_m[mask], y_m[mask])
        masks_by_area[Area(zone.floor, zone.id)] = mask
    counts, is_suppressed = {}, np.zeros(len(recent_visits), np.bool_)
    for area, mask in masks_by_area.items():
        counts[area] = None if area in suppressed_areas else _round_count_down(int(mask.sum()))
        is_suppressed |= mask & (area in suppressed_areas)
    return {
        "devices": counts[WHOLE_SITE],
        "floors": {floor: counts[Area(floor)] for floor in site.floor_ids},
        "zones": {zone.id: counts[Area(zone.floor, zone.id)] for zone in site.zones},
        "heat": _build_heat_cells(site, recent_visits.filter(~is_suppressed)).to_dicts(),
    }


def _round_count_down(count: int) -> int | None:
    """Round down, or to None: the difference of two exact counts could reveal a small one."""
    return count - count % MIN_DISCLOSED_COUNT or None


def _build_heat_cells(site: Site, devices: pl.DataFrame) -> pl.DataFrame:
    """Count each device in the smallest cell that has at least MIN_DISCLOSED_COUNT devices."""
    x0, y0, x1, y1 = site.bounds_m
    layers = []
    for division_count in _GRID_DIVISIONS:
        size_m = max(max(x1 - x0, y1 - y0) / division_count, _MIN_CELL_SIZE_M)
        centres = [
            (((pl.col(axis) - origin) // size_m + 0.5) * size_m + origin).round(2)
            for axis, origin in (("x", x0), ("y", y0))
        ]
        cells = devices.with_columns(centres)
        is_disclosed = cells.select(
            pl.len().over("floor", "x", "y") >= MIN_DISCLOSED_COUNT
        ).to_series()
        rounded_count = pl.len() // MIN_DISCLOSED_COUNT * MIN_DISCLOSED_COUNT
        layer = cells.filter(is_disclosed).group_by("floor", "x", "y").agg(devices=rounded_count)
        layers.append(layer.with_columns(size_m=round(size_m, 2)))
        devices = devices.filter(~is_disclosed)
    # Sort, because row order would reveal the order in which devices arrived.
    return pl.concat(layers).sort("size_m", "floor", "x", "y")
