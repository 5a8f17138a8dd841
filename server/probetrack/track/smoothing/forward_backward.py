"""Refine finished visits by forward-backward smoothing of a hidden Markov model.

The hidden state is a motion mode and a grid node in a window around the live track. With transition
T and likelihood L, and messages stored as ratios to the prior:

    forward[i] = L[i] * T(forward[i - 1])
    backward[i] = adjoint(T)(L[i + 1] * backward[i + 1])
    posterior[i] is proportional to prior * forward[i] * backward[i]
"""

import math
from collections.abc import Iterator

import numpy as np

from probetrack.common.jit import lean_kernel, routine
from probetrack.common.records import (
    METHODS,
    NO_VISIT,
    Bools,
    BurstArray,
    Bursts,
    Floats,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.fast_math import exp, f32
from probetrack.locate.fingerprint import inflate_radius_m
from probetrack.locate.likelihood import (
    LOG_LIKELIHOOD,
    OFF_CHANNEL_ATTENUATION_DB,
    SCAN_FIELDS,
    GainEstimate,
    Scan,
    ScanStateArray,
    compute_max_residual_db,
    update_scan,
)
from probetrack.locate.likelihood_grid import LikelihoodGrid, get_likelihood_grid
from probetrack.locate.posterior import (
    PosteriorWorkspace,
    create_posterior_workspace,
    evaluate_selected_blocks,
)
from probetrack.radio.tracking_context import TrackingContext
from probetrack.site.cells import Cells
from probetrack.track.grid_motion import (
    MOTION_MODE_COUNT,
    MOTION_MODE_PRIORS,
    GridWindow,
    TransitionGrid,
    TransitionGridBuilder,
    apply_likelihood,
    propagate_belief,
)

REFINED = METHODS.index("refined")
# A long visit is smoothed in segments, each with context bursts from its neighbours on both sides.
MAX_SEGMENT_BURSTS, CONTEXT_BURSTS = 192, 32
MAX_HISTORY_FLOATS = 12_000_000
# The window extends this many accuracy radii around each live position.
WINDOW_RADII = 1.3
# Readings this far apart share half of their error. The correlation time is the time taken to move
# that far, within these bounds.
CORRELATION_DISTANCE_M, MIN_CORRELATION_TIME_S, MAX_CORRELATION_TIME_S = 0.5, 0.3, 2.0
SPEED_INTERVAL_S = 6.0  # the interval over which speed is measured
GAIN_JITTER_DB = 1.0  # the standard deviation of the gain between bursts
MAX_PRECISION_SCALE = 2.5
# The weight of the map's stated variance against a visit's residuals, in measurements.
_VARIANCE_PRIOR_COUNT = 30.0
# The accuracy radius scales the posterior's radius and adds a multiple of the bias variance, more
# of it at rest. Fitted to the public recordings.
POSTERIOR_RADIUS_SCALE, BIAS_WEIGHT, EXTRA_BIAS_WEIGHT_AT_REST = 0.6, 0.26, 2.5
_MIN_LOG_LIKELIHOOD = f32(-25)
_SCAN_STATE = np.dtype(SCAN_FIELDS)
# `history` is (bursts, modes + 1, nodes): each mode's forward message, then the likelihood.
_LIKELIHOOD_ROW = MOTION_MODE_COUNT


def refine_visits(
    tracking_context: TrackingContext,
    positions: PositionArray,
    bursts: Bursts,
    online_mask: Bools | None = None,
) -> PositionArray:
    """Return smoothed copies of live `positions`, which may be of any visits and in any order.

    `bursts.rows` corresponds to `positions` row by row; only its measurements are read. Rows with
    no visit are returned unchanged.
    """
    refined = positions.copy()
    visit_rows = np.flatnonzero(positions["visit"] != NO_VISIT)
    order = visit_rows[np.lexsort((positions["time"][visit_rows], positions["visit"][visit_rows]))]
    visit_starts = np.flatnonzero(
        np.diff(positions["visit"][order], prepend=NO_VISIT, append=NO_VISIT)
    )
    multi_burst_visits = np.flatnonzero(np.diff(visit_starts) > 1)
    smoother = _SegmentSmoother(tracking_context, online_mask)
    for visit_index in multi_burst_visits:
        rows = order[visit_starts[visit_index] : visit_starts[visit_index + 1]]
        for segment, output_slice, window in _split_into_segments(
            tracking_context.cells, positions, rows, 0, len(rows)
        ):
            track = positions.take(segment)
            smoother.smooth_segment(
                track, Bursts(bursts.rows.take(segment), bursts.measurements), window
            )
            refined[segment[output_slice]] = track[output_slice]
    refined["method"][visit_rows] = REFINED
    return refined


class _SegmentSmoother:
    def __init__(self, tracking_context: TrackingContext, online_mask: Bools | None) -> None:
        self._cells, self._likelihood_grid = (
            tracking_context.cells,
            get_likelihood_grid(tracking_context, online_mask),
        )
        self._transition_grid_builder = TransitionGridBuilder(
            tracking_context.cells, self._likelihood_grid.geometry.floor_change_rate_per_s
        )
        self._workspace = create_posterior_workspace(self._likelihood_grid.geometry)
        self._history_buffer = np.empty(0, f32)

    def smooth_segment(self, track: PositionArray, bursts: Bursts, window: GridWindow) -> None:
        """Overwrite x, y, floor and accuracy of `track`, one segment of a live track."""
        likelihood_grid, grid = self._likelihood_grid, self._cells.grid
        track_cells = _find_nearest_cells(self._cells, track)
        node_cells = self._cells.nearest[window].ravel()
        if len(self._history_buffer) < (
            history_size := len(track) * (MOTION_MODE_COUNT + 1) * len(node_cells)
        ):
            self._history_buffer = np.empty(history_size, f32)
        history = self._history_buffer[:history_size].reshape(len(track), MOTION_MODE_COUNT + 1, -1)
        scan_state = np.zeros(1, _SCAN_STATE)
        correlation_time_s = _estimate_correlation_time_s(track)
        _compute_likelihoods(
            likelihood_grid,
            self._workspace,
            node_cells,
            track_cells,
            track,
            *bursts,
            correlation_time_s,
            scan_state,
            history,
        )
        work_buffer = np.empty((MOTION_MODE_COUNT + 2, len(node_cells)), f32)
        # Map errors that are correlated across the site do not average out as the device moves.
        bias_variance = likelihood_grid.bias_variance[track_cells] * likelihood_grid.radius_scale**2
        _run_forward_backward(
            self._transition_grid_builder.build_grid(window),
            track,
            bias_variance,
            history,
            work_buffer,
        )
        track["floor"] = window.floors[track["floor"]]
        track["x"] += grid.x0_m + window.columns.start * grid.step_m
        track["y"] += grid.y0_m + window.rows.start * grid.step_m
        track["accuracy"] *= likelihood_grid.radius_scale


def _estimate_correlation_time_s(track: PositionArray) -> float:
    """Return the time that the device takes to move CORRELATION_DISTANCE_M, within bounds."""
    end_indexes = np.searchsorted(track["time"], track["time"] + SPEED_INTERVAL_S)
    ends = track.take(end_indexes[end_indexes < len(track)])
    if not len(ends):
        return MIN_CORRELATION_TIME_S
    starts = track[: len(ends)]
    distance_m = np.hypot(ends["x"] - starts["x"], ends["y"] - starts["y"]).sum()
    duration_s = (ends["time"] - starts["time"]).sum()
    time_s = CORRELATION_DISTANCE_M * duration_s / (distance_m + 1e-9)
    return float(min(max(time_s, MIN_CORRELATION_TIME_S), MAX_CORRELATION_TIME_S))


def _split_into_segments(
    cells: Cells, positions: PositionArray, rows: Ints, start: int, end: int
) -> Iterator[tuple[Ints, slice, GridWindow]]:
    """Bisect `rows[start:end]` until each segment fits MAX_SEGMENT_BURSTS and MAX_HISTORY_FLOATS.

    Yield each segment's rows with context, the slice of them that is not context, and its window.
    """
    if end - start <= MAX_SEGMENT_BURSTS:
        context_count = min(CONTEXT_BURSTS, end - start)
        first = max(start - context_count, 0)
        segment = rows[first : end + context_count]
        window = _compute_window(cells, positions.take(segment))
        node_count = len(window.floors) * math.prod(
            axis.stop - axis.start for axis in (window.rows, window.columns)
        )
        if (
            len(segment) * (MOTION_MODE_COUNT + 1) * node_count <= MAX_HISTORY_FLOATS
            or end - start == 1
        ):
            yield segment, slice(start - first, end - first), window
            return
    yield from _split_into_segments(cells, positions, rows, start, (start + end) // 2)
    yield from _split_into_segments(cells, positions, rows, (start + end) // 2, end)


def _compute_window(cells: Cells, track: PositionArray) -> GridWindow:
    """Return the box of grid nodes that covers `track` and its accuracy radii."""
    grid, track_cells = cells.grid, _find_nearest_cells(cells, track)
    margin_m = WINDOW_RADII * track["accuracy"] + 2 * grid.step_m

    def compute_axis_slice(offset_m: Floats, node_count: int) -> slice:
        low = math.floor((offset_m - margin_m).min() / grid.step_m)
        high = math.ceil((offset_m + margin_m).max() / grid.step_m) + 1
        return slice(min(max(low, 0), node_count - 2), max(min(high, node_count), 2))

    rows = compute_axis_slice(cells.y_m[track_cells] - grid.y0_m, grid.rows)
    columns = compute_axis_slice(cells.x_m[track_cells] - grid.x0_m, grid.columns)
    return GridWindow(np.unique(track["floor"]), rows, columns)


def _find_nearest_cells(cells: Cells, track: PositionArray) -> Ints:
    """Return the index of the inside cell nearest to each position."""
    grid = cells.grid
    row = np.clip((track["y"] - grid.y0_m) / grid.step_m + 0.5, 0, grid.rows - 1)
    column = np.clip((track["x"] - grid.x0_m) / grid.step_m + 0.5, 0, grid.columns - 1)
    track_cells: Ints = cells.nearest[track["floor"], row.astype(int), column.astype(int)]
    return track_cells


@routine
def _fit_gain_and_precision(
    likelihood_grid: LikelihoodGrid,
    track_cells: Ints,
    bursts: BurstArray,
    measurements: MeasurementArray,
) -> tuple[GainEstimate, float]:
    """Return the MAP device gain along the live track, and a scale for the bursts' precision.

    The scale is the inverse of the mean squared standardised residual, within
    1..MAX_PRECISION_SCALE. Without it, a map that overstates its variance makes a moving device
    appear stationary.
    """
    model, gain, precision_scale = likelihood_grid.cells, GainEstimate(-np.inf, 0.0), 1.0
    # The second iteration excludes off-channel bursts, using the first iteration's gain.
    for _ in range(2):
        weighted_sum, precision = 0.0, 1 / likelihood_grid.gain_variance
        weighted_squares = measurement_count = _VARIANCE_PRIOR_COUNT
        for i in range(len(bursts)):
            first = bursts[i]["first"]
            burst_measurements = measurements[first : first + bursts[i]["count"]]
            if (
                compute_max_residual_db(model, track_cells[i], burst_measurements)
                > gain.mean_db - OFF_CHANNEL_ATTENUATION_DB
            ):
                for j in range(len(burst_measurements)):
                    table_index = burst_measurements[j]["sniffer"], track_cells[i]
                    weight = model.inverse_std[table_index] ** 2
                    residual_db = burst_measurements[j]["rssi"] - model.rssi_dbm[table_index]
                    precision += weight
                    weighted_sum += weight * residual_db
                    weighted_squares += weight * residual_db**2
                measurement_count += len(burst_measurements)
        gain = GainEstimate(weighted_sum / precision, GAIN_JITTER_DB**2 + 1 / precision)
        precision_scale = measurement_count / (weighted_squares - weighted_sum**2 / precision)
    return gain, min(max(precision_scale, 1.0), MAX_PRECISION_SCALE)


@lean_kernel
def _compute_likelihoods(
    likelihood_grid: LikelihoodGrid,
    workspace: PosteriorWorkspace,
    node_cells: Ints,
    track_cells: Ints,
    track: PositionArray,
    bursts: BurstArray,
    measurements: MeasurementArray,
    correlation_time_s: float,
    scan_state: ScanStateArray,
    history: Floats,
) -> None:
    """Write each burst's likelihood at the window's nodes to `history[:, _LIKELIHOOD_ROW]`.

    `node_cells` is the cell of each node, and `track_cells` the cell of each live position.
    """
    # Select the blocks that contain the window's cells. Consecutive nodes are in nearby blocks.
    block, block_start = 0, likelihood_grid.geometry.block_start
    for block in range(len(workspace.selected_blocks)):
        workspace.selected_blocks[block] = False
    for cell in node_cells:
        while cell < block_start[block]:
            block -= 1
        while cell >= block_start[block + 1]:
            block += 1
        workspace.selected_blocks[block] = True
    cell_results = workspace.cell_results
    gain, precision_scale = _fit_gain_and_precision(
        likelihood_grid, track_cells, bursts, measurements
    )
    for i in range(len(track)):
        first = bursts[i]["first"]
        burst_measurements = measurements[first : first + bursts[i]["count"]]
        scan = update_scan(
            scan_state[0], i == 0, track[i]["time"], burst_measurements, correlation_time_s
        )
        is_off_channel = (
            compute_max_residual_db(likelihood_grid.cells, track_cells[i], burst_measurements)
            < gain.mean_db - OFF_CHANNEL_ATTENUATION_DB
        )
        scan = Scan(
            0.0 if is_off_channel else precision_scale * scan.weight,
            scan.previous_measurement_count,
        )
        max_log_likelihood = f32(
            evaluate_selected_blocks(
                likelihood_grid, burst_measurements, scan, gain, True, workspace
            )
        )
        for node in range(len(node_cells)):
            history[i, _LIKELIHOOD_ROW, node] = cell_results[
                LOG_LIKELIHOOD, np.uint32(node_cells[node])
            ]
        for node in range(len(node_cells)):
            history[i, _LIKELIHOOD_ROW, node] = exp(
                max(history[i, _LIKELIHOOD_ROW, node] - max_log_likelihood, _MIN_LOG_LIKELIHOOD)
            )


@lean_kernel
def _run_forward_backward(
    transition_grid: TransitionGrid,
    track: PositionArray,
    bias_variance: Floats,
    history: Floats,
    work_buffer: Floats,
) -> None:
    """Run both passes, and write the posterior moments to `track`, relative to the window."""
    belief = work_buffer[:MOTION_MODE_COUNT]
    scratch = work_buffer[MOTION_MODE_COUNT:]
    node_count = len(transition_grid.prior)
    for is_backward in (False, True):
        for mode in range(MOTION_MODE_COUNT):
            for node in range(node_count):
                belief[mode, node] = 1
        for step in range(len(track)):
            i = len(track) - 1 - step if is_backward else step
            if step:
                elapsed_s = abs(track[i]["time"] - track[i + 1 if is_backward else i - 1]["time"])
                propagate_belief(transition_grid, belief, elapsed_s, is_backward, scratch)
            if is_backward:
                rest_probability = _write_position(
                    transition_grid, history[i], belief, scratch[0], track[i]
                )
                bias_weight = BIAS_WEIGHT + EXTRA_BIAS_WEIGHT_AT_REST * rest_probability
                track[i]["accuracy"] = inflate_radius_m(
                    track[i]["accuracy"] * POSTERIOR_RADIUS_SCALE, bias_variance[i], bias_weight
                )
            apply_likelihood(transition_grid, belief, history[i, _LIKELIHOOD_ROW])
            for mode in range(0 if is_backward else MOTION_MODE_COUNT):
                for node in range(node_count):
                    history[i, mode, node] = belief[mode, node]


@routine
def _write_position(
    transition_grid: TransitionGrid,
    forward: Floats,
    backward: Floats,
    mass: Floats,
    position: PositionArray,
) -> float:
    """Write the posterior mean and 90% radius on the most probable floor to `position`.

    Return the probability that the device is at rest, which is mode 0. `forward` and `backward` are
    the messages (modes, nodes), and `mass` (nodes,) is scratch space.
    """
    rest_mass, total_mass = f32(0), 0.0
    for node in range(len(mass)):
        mass[node] = (
            MOTION_MODE_PRIORS[0]
            * transition_grid.prior[node]
            * forward[0, node]
            * backward[0, node]
        )
        rest_mass += mass[node]
    for mode in range(1, MOTION_MODE_COUNT):
        for node in range(len(mass)):
            mass[node] += (
                MOTION_MODE_PRIORS[mode]
                * transition_grid.prior[node]
                * forward[mode, node]
                * backward[mode, node]
            )
    max_floor_mass = 0.0
    for floor in range(len(mass) // transition_grid.nodes_per_floor):
        floor_mass = moment_x = moment_y = second_moment = 0.0
        for row in range(transition_grid.nodes_per_floor // transition_grid.column_count):
            row_start = np.uint64(
                floor * transition_grid.nodes_per_floor + row * transition_grid.column_count
            )
            row_mass = row_moment = row_second_moment = f32(0)
            for column in range(np.uint64(transition_grid.column_count)):
                node_mass, x = mass[row_start + column], f32(np.int32(column))
                row_mass += node_mass
                row_moment += node_mass * x
                row_second_moment += node_mass * x * x
            floor_mass += float(row_mass)
            moment_x += float(row_moment)
            moment_y += float(row_mass * row)
            second_moment += float(row_second_moment + row_mass * row**2)
        total_mass += floor_mass
        if floor_mass > max_floor_mass:
            max_floor_mass = floor_mass
            mean_x, mean_y = moment_x / floor_mass, moment_y / floor_mass  # in grid steps
            position["floor"] = floor
            position["x"] = mean_x * transition_grid.step_m
            position["y"] = mean_y * transition_grid.step_m
            # 1 / 6 is the variance of a uniform distribution over one cell, summed over both axes.
            variance = max(second_moment / floor_mass - mean_x**2 - mean_y**2, 0.0) + 1 / 6
            position["accuracy"] = math.sqrt(math.log(10) * variance) * transition_grid.step_m
    return float(rest_mass / total_mass)
