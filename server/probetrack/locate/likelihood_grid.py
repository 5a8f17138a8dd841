"""The cells and radio map of a site, precomputed for fast likelihood evaluation.

Shapes: S sniffers, C cells, B blocks.
"""

from collections.abc import Callable
from threading import Lock
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache, cached
from scipy.ndimage import distance_transform_edt
from scipy.sparse import csr_array

from probetrack.common.records import Bools, Floats, Ints
from probetrack.locate.likelihood import MeasurementModel
from probetrack.radio.tracking_context import TrackingContext
from probetrack.site.cells import Cells, Grid, merge_cells

CELLS_PER_BLOCK = 32
LAYERS_PER_FLOOR = 2  # inside and outside
# Rows of `CellGeometry.block_bounds_m`.
MIN_X, MIN_Y, MAX_X, MAX_Y = range(4)
MIN_NOISE_DB, MIN_MAP_RSSI_DBM = 2.0, -140.0
MAX_TABULATED_DETECTIONS = 24
# Device gain, crowds and truncated scans multiply the detection odds of all sniffers by one unknown
# factor. These are the discrete prior's log factors and their probabilities.
LOG_ODDS_OFFSETS = np.array([-3.0, -1.5, 0.0, 1.5], np.float32)
LOG_ODDS_OFFSET_PROBABILITIES = np.array([0.1, 0.25, 0.5, 0.15], np.float32)
# Floor change rates of a moving device: while on stairs, and averaged over the site.
FLOOR_CHANGES_ON_STAIRS_PER_S, FLOOR_CHANGES_PER_S = 0.2, 0.002
# In units of the sniffer spacing: the baseline of the finite differences that give the RSSI
# gradient, and the largest position error that poor geometry can cause.
GRADIENT_BASELINE_SPACINGS, MAX_ERROR_SPACINGS = 0.4, 1.0
# Above this detection probability, missed detections are due to collisions, not to range.
MAX_DETECTION_PROBABILITY = 0.8
# The posterior assumes independent errors per sniffer, but map errors are correlated between
# neighbouring sniffers. These two correct its radius; they were fitted to the public recordings.
RADIUS_SCALE, CORRELATED_RADIUS_SCALE = 0.72, 1.25


class CellGeometry(NamedTuple):
    """The cells' positions and priors, grouped into blocks and layers.

    A layer is the inside of a floor (2 * floor) or the band outside it (2 * floor + 1). A block
    is a contiguous range of cells in one layer. Positions are relative to the grid's origin.
    """

    grid: Grid
    x_m: Floats  # (C,)
    y_m: Floats  # (C,)
    log_prior: Floats  # (C,) zero on open floor
    block_start: Ints  # (B + 1,) the index of each block's first cell
    block_bounds_m: Floats  # (4, B) bounding boxes: MIN_X, MIN_Y, MAX_X, MAX_Y
    block_log_prior: Floats  # (B,) the log of the summed prior of the block's cells
    layer_start: Ints  # (2 * floors + 1,) the index of each layer's first block
    prior_total: float
    nearest_cell: Ints  # (floors, rows, columns) the inside cell nearest to each grid node
    stairs_distance_m: Floats  # (C,) the distance to the nearest stairs
    stairs_exits: Ints  # (C,) a bit mask of the floors that those stairs lead to
    floor_change_rate_per_s: float  # the floor change rate of a device that is moving on stairs
    # (2, floors, rows, columns) the number of walls west of each node in its row, and south of it
    # in its column; empty if the site has no walls
    cumulative_walls: Ints


class LikelihoodGrid(NamedTuple):
    """All that the kernels read to evaluate a likelihood, for one set of online sniffers."""

    geometry: CellGeometry
    cells: MeasurementModel
    blocks: MeasurementModel  # moment-matched over each block's cells
    gain_variance: float  # of the prior on the device gain, in dB^2
    sniffer_floor: Ints  # (S,) the floor on which each sniffer's expected RSSI peaks
    area_per_sniffer_m2: float
    bias_variance: Floats  # (C,) the position variance that repeated bursts do not average out
    radius_scale: float  # the true error radius of a fix divided by the posterior's radius


def get_likelihood_grid(
    tracking_context: TrackingContext, online_mask: Bools | None = None, *, coarse: bool = False
) -> LikelihoodGrid:
    """Return the cached likelihood grid for the sniffers in `online_mask` (S,), by default all.

    A `coarse` grid merges 2 x 2 cells into one, which is sufficient for live positions.
    """
    usable = tracking_context.radio.usable
    online_mask = usable if online_mask is None else usable & online_mask
    return _get_cached_builders(tracking_context)[coarse](tracking_context, online_mask, coarse)


@cached(WeakKeyDictionary(), key=lambda tracking_context: tracking_context)
def _get_cached_builders(
    tracking_context: TrackingContext,
) -> dict[bool, Callable[[TrackingContext, Bools, bool], LikelihoodGrid]]:
    """Return a builder for each value of `coarse` that caches its latest grid.

    The caches are released together with `tracking_context`.
    """
    return {
        coarse: cached(LRUCache(1), key=lambda _, mask, __: mask.tobytes(), lock=Lock())(
            _build_likelihood_grid
        )
        for coarse in (False, True)
    }


def _build_likelihood_grid(
    tracking_context: TrackingContext, online_mask: Bools, coarse: bool
) -> LikelihoodGrid:
    cells, radio = tracking_context.cells, tracking_context.radio
    rssi_dbm = np.maximum(radio.cell_dbm, MIN_MAP_RSSI_DBM)
    map_variance = radio.cell_std_db**2
    detection_probability = np.minimum(radio.cell_detection_probability, MAX_DETECTION_PROBABILITY)
    if coarse:
        cells, merged_index = merge_cells(cells)
        rssi_dbm, map_variance, detection_probability = _average_over_groups(
            merged_index,
            tracking_context.cells.prior,
            rssi_dbm,
            map_variance,
            detection_probability,
        )

    variance = np.maximum(radio.noise_db**2 + map_variance, MIN_NOISE_DB**2)
    log_odds = np.log(detection_probability / (1 - detection_probability))
    detection_term = log_odds - np.log(variance) / 2
    missed_detection_term = compute_missed_detection_table(log_odds[online_mask])

    geometry = _build_geometry(cells)
    block_sizes = np.diff(geometry.block_start)
    block_index = np.repeat(np.arange(len(block_sizes)), block_sizes)
    block_rssi_dbm, block_variance, *block_detection_terms = _average_over_groups(
        block_index, cells.prior, rssi_dbm, variance, detection_term, missed_detection_term
    )

    inside_area_m2 = (~cells.outside).sum() * cells.grid.step_m**2
    area_per_sniffer_m2 = inside_area_m2 / max(int(online_mask.sum()), 1)
    spacing_m = float(np.sqrt(area_per_sniffer_m2))
    correlated_fraction = radio.correlation_m / (radio.correlation_m + spacing_m)
    static_variance = np.maximum(radio.fading_db**2 + map_variance, 1)
    precision = detection_probability * online_mask[:, np.newaxis] / static_variance
    gain_variance = float(radio.gain_std_db**2)
    return LikelihoodGrid(
        geometry,
        MeasurementModel(
            *_to_float32(rssi_dbm, variance**-0.5, detection_term, missed_detection_term)
        ),
        MeasurementModel(
            *_to_float32(block_rssi_dbm, block_variance**-0.5, *block_detection_terms)
        ),
        gain_variance,
        cells.floor[rssi_dbm.argmax(axis=1)],
        float(area_per_sniffer_m2),
        _compute_bias_variance(cells, rssi_dbm, precision, gain_variance, spacing_m),
        RADIUS_SCALE + CORRELATED_RADIUS_SCALE * correlated_fraction,
    )


def _average_over_groups(
    group_index: Ints, prior: Floats, rssi_dbm: Floats, variance: Floats, *other_tables: Floats
) -> list[Floats]:
    """Return the prior-weighted mean of each table (rows, C) over groups of cells.

    `group_index` (C,) is each cell's group. By the law of total variance, the variance of
    `rssi_dbm` within a group is added to `variance`.
    """
    weights = (prior / np.bincount(group_index, prior)[group_index]).astype(np.float32)
    averaging_matrix = csr_array((weights, (np.arange(len(group_index)), group_index)))
    group_rssi_dbm = rssi_dbm @ averaging_matrix
    variance = variance + (rssi_dbm - group_rssi_dbm[:, group_index]) ** 2
    return _to_float32(
        group_rssi_dbm, *(table @ averaging_matrix for table in (variance, *other_tables))
    )


def _to_float32(*tables: Floats) -> list[Floats]:
    return [np.ascontiguousarray(table, np.float32) for table in tables]


def compute_missed_detection_table(log_odds: Floats) -> Floats:
    """Return the log factor that turns a product of detection odds into a probability.

    The probability that exactly a given set of n sniffers detects a scan is the product of their
    odds times the exponential of

        table[n] = log sum_a P(a) exp(n a) / prod_s (1 + odds_s exp(a)),

    where a ranges over LOG_ODDS_OFFSETS and s over all online sniffers. Shapes: log_odds (online
    sniffers, C) gives (detection counts, C).
    """
    odds = np.exp(log_odds)
    odds_factors = np.exp(LOG_ODDS_OFFSETS)
    log_all_missed = np.array([-np.log(1 + odds * factor).sum(axis=0) for factor in odds_factors])
    log_all_missed += np.log(LOG_ODDS_OFFSET_PROBABILITIES)[:, np.newaxis]
    max_count = min(max(len(odds), 1), MAX_TABULATED_DETECTIONS)
    detection_counts = np.arange(max_count + 1, dtype=np.float32)
    log_terms = log_all_missed + np.outer(detection_counts, LOG_ODDS_OFFSETS)[:, :, np.newaxis]
    max_term = log_terms.max(axis=1)
    table: Floats = max_term + np.log(np.exp(log_terms - max_term[:, np.newaxis]).sum(axis=1))
    return table


def _compute_bias_variance(
    cells: Cells, rssi_dbm: Floats, precision: Floats, gain_variance: float, spacing_m: float
) -> Floats:
    """Return the Bayesian Cramer-Rao bound on var(x) + var(y) at each cell, (C,).

    The parameters are x, y and the device gain. The Fisher information is the sum over sniffers of
    precision * J J^T, with J = (dRSSI/dx, dRSSI/dy, 1). `rssi_dbm` and `precision` are (S, C).
    """
    grid = cells.grid
    row, column = np.divmod(cells.node % (grid.rows * grid.columns), grid.columns)
    step_count = min(max(round(GRADIENT_BASELINE_SPACINGS * spacing_m / 2 / grid.step_m), 1), 4)

    def compute_gradient(row_offset: int, column_offset: int, coordinate_m: Floats) -> Floats:
        next_cell, previous_cell = (
            cells.nearest[
                cells.floor,
                np.clip(row + sign * row_offset, 0, grid.rows - 1),
                np.clip(column + sign * column_offset, 0, grid.columns - 1),
            ]
            for sign in (1, -1)
        )
        baseline_m = np.maximum(
            coordinate_m[next_cell] - coordinate_m[previous_cell], step_count * grid.step_m
        )
        gradient: Floats = rssi_dbm.take(next_cell, axis=1) - rssi_dbm.take(previous_cell, axis=1)
        gradient /= baseline_m
        return gradient

    jacobian = (
        compute_gradient(0, step_count, cells.x_m),
        compute_gradient(step_count, 0, cells.y_m),
        np.ones_like(rssi_dbm),
    )
    information = np.array(
        [[np.einsum("sc,sc,sc->c", precision, a, b) for a in jacobian] for b in jacobian]
    )
    inside = ~cells.outside
    site_variance = float(cells.x_m[inside].var() + cells.y_m[inside].var() + grid.step_m**2)
    max_axis_variance = min(site_variance, (MAX_ERROR_SPACINGS * spacing_m) ** 2) / 2
    prior_information = np.diag(1 / np.array([max_axis_variance, max_axis_variance, gain_variance]))
    covariance = np.linalg.inv(information.T + prior_information)  # (C, 3, 3)
    bound: Floats = covariance[:, [0, 1], [0, 1]].sum(axis=1)
    return bound


def _build_geometry(cells: Cells) -> CellGeometry:
    grid = cells.grid
    x_m, y_m = cells.x_m - grid.x0_m, cells.y_m - grid.y0_m
    prior = cells.prior / cells.prior[~cells.outside].max()
    layer = LAYERS_PER_FLOOR * cells.floor + cells.outside
    layer_first_cell = np.searchsorted(layer, np.arange(LAYERS_PER_FLOOR * len(cells.nearest) + 1))
    index_in_layer = np.arange(len(layer)) - layer_first_cell[layer]
    block_start = np.flatnonzero(index_in_layer % CELLS_PER_BLOCK == 0)
    bounds_m = [
        extremum.reduceat(coordinate_m, block_start)
        for extremum in (np.minimum, np.maximum)
        for coordinate_m in (x_m, y_m)
    ]
    stairs_prior = float(cells.prior[cells.exits > 0].sum())
    min_stairs_prior = FLOOR_CHANGES_PER_S / FLOOR_CHANGES_ON_STAIRS_PER_S
    return CellGeometry(
        grid,
        x_m.astype(np.float32),
        y_m.astype(np.float32),
        np.log(prior).astype(np.float32),
        np.append(block_start, len(layer)),
        np.array(bounds_m, np.float32),
        np.log(np.add.reduceat(prior, block_start)).astype(np.float32),
        np.searchsorted(block_start, layer_first_cell),
        float(prior.sum()),
        cells.nearest,
        *_find_nearest_stairs(cells),
        FLOOR_CHANGES_PER_S / max(stairs_prior, min_stairs_prior),
        _count_cumulative_walls(cells),
    )


def _count_cumulative_walls(cells: Cells) -> Ints:
    east, north = cells.wall_east, cells.wall_north
    counts = np.array([east.cumsum(axis=2) - east, north.cumsum(axis=1) - north], np.int32)
    return counts if counts.any() else counts[:0]


def _find_nearest_stairs(cells: Cells) -> tuple[Floats, Ints]:
    """Return each cell's distance to the nearest stairs on its floor, and their exit mask."""
    exits, distance_steps = np.zeros(cells.nearest.shape, np.uint64), np.zeros(cells.nearest.shape)
    exits.flat[cells.node] = cells.exits
    for floor in np.flatnonzero(exits.any(axis=(1, 2))):
        distance_steps[floor], nearest_node = distance_transform_edt(
            exits[floor] == 0, return_indices=True
        )
        exits[floor] = exits[floor][tuple(nearest_node)]
    return distance_steps.ravel()[cells.node] * cells.grid.step_m, exits.ravel()[cells.node]
