"""A site's zones rasterised on a fine grid, so that finding a point's zones is one lookup."""

from typing import Any, NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray

from probetrack.common.records import Floats, Ints
from probetrack.site.cells import OBSTACLE_WEIGHT
from probetrack.site.plan import Floor, Site

MIN_STEP_M = 0.1
MAX_CELLS = 1_500_000
# Limits the total of cells filled over all zones, however much they overlap.
MAX_FILLED_CELLS = 4_000_000
# Positive, so that a position just outside the outline still has a normalisable distribution.
_OFF_FLOOR_WEIGHT = 1e-15

GRID = np.dtype(
    [("x0_m", "<f8"), ("y0_m", "<f8"), ("first", "<i8"), ("rows", "<i8"), ("columns", "<i8")]
)


type GridArray = NDArray[Any]


class ZoneRaster(NamedTuple):
    """A patch is the set of cells with the same zones and the same prior weight."""

    step_m: float
    grids: GridArray  # one per floor; a floor without zones has `rows` = 0
    patches: Ints  # the patch of each cell, by floor and then by row
    weight: Floats  # (P,) the prior weight of a device being in each patch
    first_zone: Ints  # (P + 1,) patch p's zones are zones[first_zone[p]:first_zone[p + 1]]
    zones: Ints
    depth: int  # the maximum number of zones that overlap at a cell


def rasterize_zones(site: Site) -> ZoneRaster:
    polygons = [shapely.Polygon(zone.polygon) for zone in site.zones]
    zoned_floor_ids = {zone.floor for zone in site.zones}
    floors = {i: floor for i, floor in enumerate(site.floors) if floor.id in zoned_floor_ids}
    boxes = {
        i: shapely.MultiPolygon([(p, []) for p in f.outline]).envelope for i, f in floors.items()
    }
    zone_floors = [site.floor_ids.index(zone.floor) for zone in site.zones]
    filled_m2 = sum(
        (p.envelope & boxes[f]).area for p, f in zip(polygons, zone_floors, strict=True)
    )
    floors_m2 = sum(box.area for box in boxes.values())
    step_m = max(MIN_STEP_M, max(floors_m2 / MAX_CELLS, filled_m2 / MAX_FILLED_CELLS) ** 0.5)

    grids, cell_count = np.zeros(len(site.floors), GRID), 0
    for index, box in boxes.items():
        x0, y0, x1, y1 = box.bounds
        rows, columns = (int(np.ceil(span / step_m)) + 2 for span in (y1 - y0, x1 - x0))
        grids[index] = x0 - step_m, y0 - step_m, cell_count, rows, columns
        cell_count += rows * columns
    weight = np.full(cell_count, _OFF_FLOOR_WEIGHT, np.float32)
    for index, floor in floors.items():
        _fill_prior_weights(weight, floor, grids[index], step_m)

    # Zobrist hashing: a sum of random keys identifies each combination of zones and weight.
    zone_hashes = np.random.default_rng(0).integers(0, 2**64, len(polygons), np.uint64)
    keys = weight.view(np.uint32).astype(np.uint64)
    cells = [
        _find_polygon_cells(p, grids[f], step_m) for p, f in zip(polygons, zone_floors, strict=True)
    ]
    for zone_hash, inside in zip(zone_hashes, cells, strict=True):
        keys[inside] += zone_hash
    run_starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[:cell_count])
    _, first_runs, run_patches = np.unique(keys[run_starts], return_index=True, return_inverse=True)
    patches = np.repeat(run_patches.astype(np.int32), np.diff(run_starts, append=cell_count))
    zone_patches = [np.unique(patches[inside]) for inside in cells]
    pair_patches = np.concatenate([np.zeros(0, np.int32), *zone_patches])
    zones = np.repeat(np.arange(len(zone_patches), dtype=np.int32), [len(m) for m in zone_patches])
    depths = np.bincount(pair_patches, minlength=len(first_runs))
    return ZoneRaster(
        step_m,
        grids,
        patches,
        weight[run_starts[first_runs]],
        np.append(0, np.cumsum(depths)),
        zones[np.argsort(pair_patches, kind="stable")],
        int(depths.max(initial=0)),
    )


def _fill_prior_weights(weight: Floats, floor: Floor, grid: GridArray, step_m: float) -> None:
    outline = shapely.union_all([shapely.Polygon(ring) for ring in floor.outline])
    obstacles = shapely.union_all([shapely.Polygon(ring) for ring in floor.obstacles])
    for area, value in (outline, 1.0), (outline & obstacles, OBSTACLE_WEIGHT):
        for part in shapely.get_parts(area):
            if part.area > 0:
                weight[_find_polygon_cells(part, grid, step_m)] = value


def _find_polygon_cells(polygon: shapely.Polygon, grid: GridArray, step_m: float) -> Ints:
    """Return the cells whose centres are in `polygon`, excluding the grid's border.

    This is a scanline fill with the even-odd rule. Polygons that share an edge share no cell.
    """
    points, ring = shapely.get_coordinates(shapely.get_rings(polygon), return_index=True)
    points = (points - [grid["x0_m"], grid["y0_m"]]) / step_m - 0.5
    is_edge = ring[1:] == ring[:-1]
    tail, head = points[:-1][is_edge], points[1:][is_edge]
    rising = (tail[:, 1] < head[:, 1])[:, None]
    low, high = np.where(rising, tail, head), np.where(rising, head, tail)
    first, last = (np.ceil(p[:, 1]).clip(1, grid["rows"] - 1).astype(np.int64) for p in (low, high))
    row, edge = _concatenate_ranges(first, last), np.repeat(np.arange(len(first)), last - first)
    run, rise = (high - low)[edge].T
    x = low[edge, 0] + (row - low[edge, 1]) / rise * run
    column = np.ceil(x).clip(1, grid["columns"] - 1).astype(np.int64)
    crossings = np.sort(grid["first"] + row * grid["columns"] + column)
    return _concatenate_ranges(crossings[::2], crossings[1::2])


def _concatenate_ranges(starts: Ints, ends: Ints) -> Ints:
    """Return the concatenation of range(start, end) for each pair."""
    lengths = ends - starts
    offsets: Ints = np.repeat(ends - np.cumsum(lengths), lengths)
    return offsets + np.arange(int(lengths.sum()))
