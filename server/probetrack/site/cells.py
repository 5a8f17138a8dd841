"""Discretise a site into cells: a square grid over every floor, and a band around the outside."""

import math
from typing import NamedTuple

import numpy as np
import shapely
from scipy.ndimage import distance_transform_edt, gaussian_filter
from shapely.geometry.base import BaseGeometry

from probetrack.common.errors import InputError
from probetrack.common.records import Bools, Floats, Ints
from probetrack.site.plan import Floor, Site

# Position error is about a third of the sniffer spacing, so finer cells do not improve it.
CELLS_PER_SNIFFER = 100
MIN_CELLS_PER_FLOOR, MAX_CELLS_PER_FLOOR = 800, 6_000
MIN_STEP_M = 0.25
# These limits bound the memory of the largest sites.
MAX_NODES, MAX_NODES_TIMES_SNIFFERS = 300_000, 20_000_000
MAX_WALL_TESTS = 1_000_000_000
# Prior weight inside an obstacle, relative to open floor. Not zero: a phone may lie on a desk.
OBSTACLE_WEIGHT = 0.03
# Typical distance that people keep from obstacles and from the outline.
OBSTACLE_CLEARANCE_M, EDGE_CLEARANCE_M = 0.5, 1.5
OUTSIDE_PRIOR = 0.1  # prior probability of the outside band
MIN_BAND_M, MAX_BAND_M = 4.0, 12.0
PATCH_SIDE = 8  # in nodes


class Grid(NamedTuple):
    """Node (row, column) lies at (x0_m + column * step_m, y0_m + row * step_m) on every floor.

    Checkpoints hold a checksum of `repr(grid)`, so the class and field names must not change.
    """

    x0_m: float
    y0_m: float
    step_m: float
    rows: int
    columns: int


class Cells(NamedTuple):
    """The grid's nodes that a device can occupy. Arrays are (C,) unless they say otherwise.

    Cells are ordered by floor, then inside before outside, then by square patch, so that adjacent
    indexes are mostly adjacent on the plan. The outside band is subsampled.
    """

    grid: Grid
    x_m: Floats
    y_m: Floats
    floor: Ints
    node: Ints  # index into a flattened (floors, rows, columns) array
    prior: Floats  # sums to one
    outside: Bools
    nearest: Ints  # (floors, rows, columns): the closest cell inside that floor's outline
    wall_east: Bools  # (floors, rows, columns): a wall lies between this node and the next
    wall_north: Bools
    exits: Ints  # uint64: bit f is set where stairs lead from this cell to floor f


def build_cells(site: Site) -> Cells:
    """Choose the site's grid, and compute each cell's prior probability and connectivity."""
    outlines = [_union_polygons(floor.outline) for floor in site.floors]
    area_m2 = max(outline.area for outline in outlines)
    band_width_m = min(max(math.sqrt(area_m2) / 5, MIN_BAND_M), MAX_BAND_M)
    grid = _choose_grid(site, [outline.area for outline in outlines], band_width_m)
    _validate_wall_count(site, grid)
    x_m, y_m = compute_node_positions_m(grid)
    weight = np.array(
        [
            _compute_inside_weights(f, outline, grid)
            for f, outline in zip(site.floors, outlines, strict=True)
        ]
    )
    inside = weight > 0
    band = _find_outside_band(site, inside, grid, band_width_m)
    inside_prior = weight / weight.sum() * (1 - OUTSIDE_PRIOR)
    outside_prior = band / max(int(band.sum()), 1) * OUTSIDE_PRIOR
    weight = inside_prior + outside_prior

    floor, floor_node = np.nonzero(weight)
    row, column = np.divmod(floor_node, grid.columns)
    order = np.lexsort((column // PATCH_SIDE, row // PATCH_SIDE, band[floor, floor_node], floor))
    floor, floor_node = floor[order], floor_node[order]
    node_to_cell = np.zeros(weight.shape, np.int32)
    node_to_cell[floor, floor_node] = np.arange(len(floor))
    shape = (len(site.floors), grid.rows, grid.columns)
    nearest = [
        cells[tuple(distance_transform_edt(~mask, return_indices=True)[1])]
        for cells, mask in zip(node_to_cell.reshape(shape), inside.reshape(shape), strict=True)
    ]
    wall_east = np.array([_find_blocked_steps(f, grid, grid.step_m, 0.0) for f in site.floors])
    wall_north = np.array([_find_blocked_steps(f, grid, 0.0, grid.step_m) for f in site.floors])
    return Cells(
        grid=grid,
        x_m=x_m[floor_node],
        y_m=y_m[floor_node],
        floor=floor,
        node=floor * len(x_m) + floor_node,
        prior=weight[floor, floor_node] / weight.sum(),
        outside=band[floor, floor_node],
        nearest=np.array(nearest),
        wall_east=wall_east.reshape(shape),
        wall_north=wall_north.reshape(shape),
        exits=(_compute_exit_masks(site, grid) * inside)[floor, floor_node],
    )


def merge_cells(cells: Cells) -> tuple[Cells, Ints]:
    """Downsample `cells` to twice the step. Also return each input cell's merged index, (C,).

    A merged cell lies at the prior-weighted centroid of its input cells, near its node.
    """
    fine_grid = cells.grid
    half_step_m = fine_grid.step_m / 2
    rows, columns = (fine_grid.rows + 1) // 2, (fine_grid.columns + 1) // 2
    grid = Grid(
        fine_grid.x0_m + half_step_m,
        fine_grid.y0_m + half_step_m,
        2 * fine_grid.step_m,
        rows,
        columns,
    )
    row, column = np.divmod(cells.node % (fine_grid.rows * fine_grid.columns), fine_grid.columns)
    # The outside band is subsampled, so it is merged in blocks of 4 x 4 nodes instead of 2 x 2.
    row, column = (np.where(cells.outside, index // 4 * 2, index // 2) for index in (row, column))
    node = (cells.floor * rows + row) * columns + column
    patch = row // PATCH_SIDE * columns + column // PATCH_SIDE
    # The key sorts by floor, inside before outside, patch and node, as `Cells` requires.
    floor_and_side = 2 * cells.floor + cells.outside
    sort_key = (floor_and_side * rows * columns + patch) * (node.max() + 1) + node
    _, first, merged = np.unique(sort_key, return_index=True, return_inverse=True)
    prior = np.bincount(merged, cells.prior).astype(float)
    exits = np.zeros(len(first), np.uint64)
    np.bitwise_or.at(exits, merged, cells.exits)
    nearest = merged[cells.nearest[:, ::2, ::2]].astype(np.int32)
    nearest.flat[node[~cells.outside]] = merged[~cells.outside]
    x_m, y_m = (np.bincount(merged, cells.prior * axis) / prior for axis in (cells.x_m, cells.y_m))
    # A merged step is blocked only if both fine rows (or columns) are, so doorways stay open.
    walls = []
    for wall, step_axis, lane_axis in ((cells.wall_east, 4, 2), (cells.wall_north, 2, 3)):
        padded = np.pad(wall, ((0, 0), (0, fine_grid.rows % 2), (0, fine_grid.columns % 2)))
        crossed = np.logical_or.reduce(padded.reshape(-1, rows, 2, columns, 2), axis=step_axis)
        walls.append(np.logical_and.reduce(crossed, axis=lane_axis))
    floor, outside = cells.floor[first], cells.outside[first]
    wall_east, wall_north = walls
    merged_cells = Cells(
        grid, x_m, y_m, floor, node[first], prior, outside, nearest, wall_east, wall_north, exits
    )
    return merged_cells, merged


def compute_node_positions_m(grid: Grid) -> tuple[Floats, Floats]:
    """Return x and y of one floor's nodes, each (rows * columns,)."""
    row, column = np.divmod(np.arange(grid.rows * grid.columns), grid.columns)
    return grid.x0_m + column * grid.step_m, grid.y0_m + row * grid.step_m


def _choose_grid(site: Site, areas_m2: list[float], band_width_m: float) -> Grid:
    """Return a centred grid with about CELLS_PER_SNIFFER cells a sniffer, within the limits."""
    sniffer_count = max(len(site.sniffers), 1)
    cell_count = CELLS_PER_SNIFFER * sniffer_count * max(areas_m2) / sum(areas_m2)
    cell_count = min(max(cell_count, MIN_CELLS_PER_FLOOR), MAX_CELLS_PER_FLOOR)
    step_m = max(math.sqrt(max(areas_m2) / cell_count), MIN_STEP_M)
    max_nodes_per_floor = min(MAX_NODES, MAX_NODES_TIMES_SNIFFERS / sniffer_count) / len(
        site.floors
    )
    x0, y0, x1, y1 = site.bounds_m
    while True:
        margin = max(math.ceil(band_width_m / step_m), 2)
        rows, columns = (math.ceil(span / step_m) + 2 * margin for span in (y1 - y0, x1 - x0))
        if rows * columns <= max_nodes_per_floor:
            x0_m = (x0 + x1 - (columns - 1) * step_m) / 2
            y0_m = (y0 + y1 - (rows - 1) * step_m) / 2
            return Grid(x0_m, y0_m, step_m, rows, columns)
        step_m *= 1.1


def _validate_wall_count(site: Site, grid: Grid) -> None:
    """Reject a site whose radio map would need more than MAX_WALL_TESTS wall-node tests."""
    spans_m = [np.diff(wall, axis=0) for floor in site.floors for wall in floor.walls]
    lengths_m = np.linalg.norm(np.concatenate([np.zeros((0, 2)), *spans_m]), axis=1)
    sniffer_count, grid_side = len(site.sniffers), max(grid.rows, grid.columns)
    # A segment occludes about as many nodes as a strip of its length across half of the grid.
    occluded_counts = np.minimum(lengths_m / grid.step_m, grid_side) * grid_side / 2 + 10
    if sniffer_count * occluded_counts.sum() > MAX_WALL_TESTS:
        raise InputError(
            f"floors: {len(lengths_m):,} wall segments are too many for {sniffer_count:,} sniffers;"
            " draw only the main walls, or split the site into several"
        )


def _compute_inside_weights(floor: Floor, outline: BaseGeometry, grid: Grid) -> Floats:
    """Return each node's unnormalised prior, (rows * columns,); zero outside `outline`."""
    x_m, y_m = compute_node_positions_m(grid)
    # Parts narrower than a cell could fall between the nodes, so they are widened.
    thin_parts = outline.difference(outline.buffer(-grid.step_m / 2).buffer(grid.step_m))
    inside = shapely.intersects_xy(outline.union(thin_parts.buffer(0.75 * grid.step_m)), x_m, y_m)
    # Obstacle coverage is sampled at 3 x 3 points in each node's square.
    east_m, north_m = (np.mgrid[-1:2, -1:2] * grid.step_m / 3).reshape(2, 9, 1)
    blocked = shapely.contains_xy(
        _union_polygons(floor.obstacles), x_m[inside] + east_m, y_m[inside] + north_m
    )
    weight = np.zeros(len(x_m))
    weight[inside] = np.where(blocked, OBSTACLE_WEIGHT, 1.0).mean(axis=0)

    def blur_field(field: Floats, length_m: float) -> Floats:
        plan = field.reshape(grid.rows, grid.columns)
        return np.ravel(gaussian_filter(plan, length_m / grid.step_m, mode="constant"))

    # The 0.3 keeps the interior of an obstacle from being down-weighted twice.
    obstacle_factor = 0.3 + blur_field(weight, OBSTACLE_CLEARANCE_M)
    edge_factor = blur_field(1.0 * inside, EDGE_CLEARANCE_M)
    return weight * obstacle_factor * edge_factor


def _find_outside_band(site: Site, inside: Bools, grid: Grid, band_width_m: float) -> Bools:
    """Return a mask of the outside nodes around the ground-level floors, (floors, nodes)."""
    elevations_m = np.abs([floor.elevation_m for floor in site.floors])
    ground_floors = np.flatnonzero(elevations_m <= elevations_m.min() + 1.0)
    # A passer-by is only counted, so the band is subsampled.
    stride = max(round(band_width_m / 3 / grid.step_m), 2)
    sampled = np.zeros((grid.rows, grid.columns), np.bool_)
    sampled[::stride, ::stride] = True
    candidate_nodes = sampled.ravel() & ~inside[ground_floors].any(axis=0)
    band = np.zeros_like(inside)
    for floor in ground_floors:
        steps = distance_transform_edt(~inside[floor].reshape(sampled.shape))
        band[floor] = candidate_nodes & (np.ravel(steps) <= max(band_width_m / grid.step_m, stride))
    return band


def _find_blocked_steps(floor: Floor, grid: Grid, east_m: float, north_m: float) -> Bools:
    """Return whether the step (east_m, north_m) from each node intersects a wall."""
    blocked = np.zeros(grid.rows * grid.columns, np.bool_)
    if floor.walls:
        starts = np.column_stack(compute_node_positions_m(grid))
        steps = shapely.linestrings(np.stack([starts, starts + np.array([east_m, north_m])], 1))
        walls = [shapely.linestrings(wall) for wall in floor.walls]
        blocked[shapely.STRtree(np.asarray(steps)).query(walls, "intersects")[1]] = True
    return blocked


def _compute_exit_masks(site: Site, grid: Grid) -> Ints:
    """Return a bit mask of the other floors reachable from each node, (floors, nodes).

    In a site with no stairs, every floor is reachable from every node.
    """
    x_m, y_m = compute_node_positions_m(grid)
    floor_ids = site.floor_ids
    floor_bits = np.uint64(1) << np.arange(len(floor_ids), dtype=np.uint64)
    exits = np.zeros((len(floor_ids), len(x_m)), np.uint64)
    if not site.stairs:
        exits[:] = floor_bits.sum()
    for stairs in site.stairs:
        stairs_area = shapely.Polygon(stairs.polygon).buffer(0.75 * grid.step_m)
        floors = np.unique([floor_ids.index(floor) for floor in stairs.floors])
        exits[np.ix_(floors, shapely.intersects_xy(stairs_area, x_m, y_m))] |= floor_bits[
            floors
        ].sum()
    return exits & ~floor_bits[:, np.newaxis]


def _union_polygons(polygons: list[list[tuple[float, float]]]) -> BaseGeometry:
    return shapely.union_all([shapely.Polygon(polygon) for polygon in polygons])
