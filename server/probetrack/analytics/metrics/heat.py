"""Time spent in square cells. Cells are stored by centre, so they survive a plan change."""

from typing import Any, cast

import numpy as np
import polars as pl
import shapely
from numpy.typing import NDArray

from probetrack.analytics.metrics.area_metrics import RollupSums
from probetrack.analytics.metrics.suppression import round_to_privacy_step
from probetrack.analytics.occupancy_model import SiteOccupancyModels
from probetrack.site.plan import Site

HEAT_CELL = np.dtype([("x", "<f8"), ("y", "<f8"), ("seconds", "<f4")])
type HeatCellArray = NDArray[Any]
_MAX_CELLS = 4_096
# A cell with less has only the rounding error of time that was added and later subtracted.
_MIN_CELL_S = 0.1


def compute_cell_size_m(site: Site) -> float:
    """Return a power of two, so that finer cells from an earlier plan fall within one cell."""
    x0, y0, x1, y1 = site.bounds_m
    min_cell_area_m2 = (x1 - x0) * (y1 - y0) / _MAX_CELLS
    exponent = np.ceil(np.log2(min_cell_area_m2) / 2)
    return float(2 ** max(exponent, 0))


def aggregate_heat_cells(heat: HeatCellArray, cell_m: float) -> HeatCellArray:
    """Sum the rows of `heat` into one row per occupied cell of size `cell_m`."""
    if not len(heat):
        return heat
    columns, rows = (np.floor(heat[axis] / cell_m).astype(np.int64) for axis in "xy")
    left, bottom, height = columns.min(), rows.min(), np.ptp(rows) + 1
    flat_indexes = (columns - left) * height + rows - bottom
    cells, inverse = np.unique(flat_indexes, return_inverse=True)
    summed = np.zeros(len(cells), HEAT_CELL)
    summed["x"] = (cells // height + left + 0.5) * cell_m
    summed["y"] = (cells % height + bottom + 0.5) * cell_m
    summed["seconds"] = np.bincount(inverse, heat["seconds"])
    return summed.compress(summed["seconds"] >= _MIN_CELL_S)


def round_heat_cells(heat: HeatCellArray) -> HeatCellArray:
    """Round one stored period's cells to the privacy step in minutes, for viewers."""
    heat = heat.copy()
    heat["seconds"] = round_to_privacy_step(heat["seconds"], 60.0)
    return heat.compress(heat["seconds"] > 0)


def build_heat_map(
    site: Site,
    floor_sums: RollupSums,
    models: SiteOccupancyModels,
    heat: list[list[HeatCellArray]],
    min_minutes: float,
) -> tuple[pl.DataFrame, float | None]:
    """Return each floor's cells, and the fraction of all person time that they contain.

    `heat` is indexed by floor, then period. Cells under `min_minutes` are omitted.
    """
    person_s = np.nan_to_num(floor_sums.estimate_person_seconds(models)[:, 0])
    phone_s = floor_sums.compute_phone_seconds()[:, 0]
    cell_m, tables = compute_cell_size_m(site), []
    for row, (floor, _) in enumerate(floor_sums.areas):
        cells = aggregate_heat_cells(np.concatenate([np.zeros(0, HEAT_CELL), *heat[row]]), cell_m)
        cells = _drop_private_cells(cells, site, floor, cell_m)
        people_per_phone = person_s[row] / phone_s[row] if person_s[row] and phone_s[row] else 1
        minutes = (cells["seconds"].astype(float) * people_per_phone / 60).round(2)
        table = pl.DataFrame({"x": cells["x"], "y": cells["y"], "person_minutes": minutes})
        table = table.select(pl.lit(floor).alias("floor"), pl.all())
        tables.append(table.filter(minutes >= min_minutes))
    table = pl.concat(tables)
    disclosed_s = float(table["person_minutes"].sum()) * 60
    if not person_s.any():
        return table, None
    disclosed_fraction = cast(float, disclosed_s / person_s.sum())
    return table, round(min(disclosed_fraction, 1), 3)


def filter_cells_by_zone(cells: pl.DataFrame, site: Site, zone_id: str) -> pl.DataFrame:
    polygon = next(shapely.Polygon(zone.polygon) for zone in site.zones if zone.id == zone_id)
    return cells.filter(
        shapely.intersects_xy(polygon, cells["x"].to_numpy(), cells["y"].to_numpy())
    )


def _drop_private_cells(
    heat: HeatCellArray, site: Site, floor: str | None, cell_m: float
) -> HeatCellArray:
    """Drop cells that intersect a private zone, including one made private after storage."""
    rings = [zone.polygon for zone in site.zones if zone.private and zone.floor == floor]
    if not rings:
        return heat
    private = shapely.union_all([shapely.Polygon(ring) for ring in rings])
    shapely.prepare(private)
    x, y, half_size_m = heat["x"], heat["y"], 0.499 * cell_m
    cells = shapely.box(x - half_size_m, y - half_size_m, x + half_size_m, y + half_size_m)
    return heat.compress(~shapely.intersects(private, cells))
