"""Select the measurement update for a burst: initialization, the UKF, the grid, or none."""

import math
from typing import NamedTuple

import numpy as np

from probetrack.common.jit import routine
from probetrack.common.records import MEASUREMENT, Floats, MeasurementArray
from probetrack.locate.layers import get_layer_floor, is_outside_layer
from probetrack.locate.likelihood import (
    DEGREES_OF_FREEDOM,
    LOG_LIKELIHOOD,
    MAX_SCAN_MEASUREMENTS,
    OFF_CHANNEL_ATTENUATION_DB,
    RESIDUAL_MODE,
    RESIDUAL_SCALE_ABOVE,
    RESIDUAL_SCALE_BELOW,
    GainEstimate,
    Scan,
    compute_log_likelihood,
    compute_max_residual_db,
    compute_precision_factor,
    copy_scan_measurements,
    update_scan,
)
from probetrack.locate.likelihood_grid import LikelihoodGrid
from probetrack.locate.posterior import (
    Gaussian2D,
    PosteriorWorkspace,
    compute_log_marginal_likelihood,
    create_posterior_workspace,
    find_nearest_cell,
    select_plausible_blocks,
)
from probetrack.track.imm_ukf.imm import (
    MODE_COUNT,
    STATIONARY,
    ImmStateArray,
    ModeMixture,
    allocate_mixture,
    combine_modes,
    inflate_covariance,
)
from probetrack.track.imm_ukf.parameters import PARAMETERS
from probetrack.track.imm_ukf.ukf import (
    NOISE_VARIANCE,
    OBSERVED_DBM,
    SCRATCH_ROW_COUNT,
    STATE_SIZE,
    FloorRadioMap,
    compute_stencil,
    interpolate_table,
)

INITIALIZE, UKF_UPDATE, GRID_UPDATE, PREDICT_ONLY = range(4)
_MAX_UINT8 = 255
# What the columns of an observations array hold between the two passes that fill it.
_RESIDUAL_DB, _INVERSE_STD = range(2)


class UpdateSelection(NamedTuple):
    """The update selected for a burst, and its inputs."""

    kind: int  # INITIALIZE, UKF_UPDATE, GRID_UPDATE or PREDICT_ONLY
    elapsed_s: float
    scan: Scan
    # If not zero, this many rows of `UkfWorkspace.scan_measurements` replace the burst's own.
    scan_measurement_count: int
    reinitialization_probability: float  # that the device's position is independent of its track
    gain: GainEstimate  # the prior
    flat_prior: Gaussian2D  # a very wide Gaussian, centred near the most probable block of cells


class UkfWorkspace(NamedTuple):
    """Preallocated arrays, which are reused for each burst."""

    grid_workspace: PosteriorWorkspace
    mixture: ModeMixture
    scan_measurements: MeasurementArray  # the stored measurements of a track's first scan
    observations: Floats  # (sniffers, 2) for `update_state`
    mode_log_likelihoods: Floats  # (MODE_COUNT,)
    scratch: Floats  # (SCRATCH_ROW_COUNT, STATE_SIZE)


def allocate_ukf_workspace(likelihood_grid: LikelihoodGrid) -> UkfWorkspace:
    sniffer_count = len(likelihood_grid.cells.rssi_dbm)
    return UkfWorkspace(
        grid_workspace=create_posterior_workspace(likelihood_grid.geometry),
        mixture=allocate_mixture(),
        scan_measurements=np.zeros(MAX_SCAN_MEASUREMENTS, MEASUREMENT),
        observations=np.zeros((sniffer_count, 2)),
        mode_log_likelihoods=np.zeros(MODE_COUNT),
        scratch=np.zeros((SCRATCH_ROW_COUNT, STATE_SIZE)),
    )


@routine
def select_update(
    likelihood_grid: LikelihoodGrid,
    workspace: UkfWorkspace,
    state: ImmStateArray,
    is_new_track: bool,
    time: float,
    measurements: MeasurementArray,
) -> UpdateSelection:
    """Select the update for a burst, and advance the scan and the counters in `state`.

    Unless `is_new_track`, `workspace.mixture` must hold the predicted modes.

    Divergence is detected by Page's CUSUM test, c = max(c + LLR - drift, 0), where LLR is the
    log-likelihood ratio of the whole site to the predicted cell. See `TrackerParameters`.
    """
    mixture, grid_workspace = workspace.mixture, workspace.grid_workspace
    elapsed_s = max(time - state["time"], 0.0)
    moving_probability = 0.0 if is_new_track else 1 - mixture.probability[STATIONARY]
    half_weight_interval_s = PARAMETERS.scan_half_weight_interval_s * (1 - moving_probability / 2)
    scan = update_scan(state, is_new_track, time, measurements, half_weight_interval_s)

    scan_size = int(state["scan_count"])
    if is_new_track or (
        state["is_first_scan"]
        and scan.previous_measurement_count > 0
        and scan_size <= MAX_SCAN_MEASUREMENTS
    ):
        # The posterior from part of a scan is far from Gaussian, so each further burst of the
        # first scan initializes the track again, from all of that scan's measurements.
        state["is_first_scan"], state["weak_burst_count"], state["divergence_cusum"] = True, 0, 0.0
        stored_count = 0 if is_new_track else scan_size
        scan, prior_gain = Scan(1.0, 0), GainEstimate(0.0, likelihood_grid.gain_variance)
        copy_scan_measurements(state, workspace.scan_measurements[:stored_count])
        full_scan = measurements if is_new_track else workspace.scan_measurements[:stored_count]
        flat_prior = select_plausible_blocks(
            likelihood_grid, full_scan, scan, prior_gain, grid_workspace
        )
        return UpdateSelection(
            INITIALIZE, elapsed_s, scan, stored_count, 1.0, prior_gain, flat_prior
        )

    position, gain = combine_modes(mixture)
    layer = int(state["layer"])
    floor, is_outside = get_layer_floor(layer), is_outside_layer(layer)
    cell = find_nearest_cell(likelihood_grid.geometry, floor, position.x_m, position.y_m)
    max_residual_db = (
        compute_max_residual_db(likelihood_grid.cells, cell, measurements) - gain.mean_db
    )
    is_weak = not is_outside and max_residual_db < -OFF_CHANNEL_ATTENUATION_DB
    state["is_first_scan"] = False
    state["weak_burst_count"] = min(state["weak_burst_count"] + 1, _MAX_UINT8) if is_weak else 0

    kind = GRID_UPDATE
    reinitialization_probability = min(
        PARAMETERS.base_reinitialization_probability
        + moving_probability * (elapsed_s / PARAMETERS.reinitialization_time_s) ** 2,
        PARAMETERS.max_reinitialization_probability,
    )
    if is_weak and state["weak_burst_count"] <= PARAMETERS.max_weak_burst_count:
        return UpdateSelection(
            PREDICT_ONLY, elapsed_s, scan, 0, reinitialization_probability, gain, position
        )
    if is_outside:
        gain = get_reset_gain(likelihood_grid)
        reinitialization_probability += PARAMETERS.outside_reinitialization_probability
    elif is_weak or (
        max_residual_db > OFF_CHANNEL_ATTENUATION_DB
        and gain.variance > PARAMETERS.converged_gain_variance_db2
    ):
        gain = get_reset_gain(likelihood_grid)
        reinitialization_probability = max(
            reinitialization_probability, PARAMETERS.divergence_reinitialization_probability
        )
    elif elapsed_s <= PARAMETERS.max_ukf_gap_s:
        kind = UKF_UPDATE

    inflated_gain = GainEstimate(
        gain.mean_db, gain.variance + PARAMETERS.gain_mismatch_variance_db2
    )
    flat_prior = select_plausible_blocks(
        likelihood_grid, measurements, scan, inflated_gain, grid_workspace
    )
    if kind == UKF_UPDATE:
        compute_log_likelihood(
            likelihood_grid.cells,
            measurements,
            scan,
            gain,
            cell,
            cell + 1,
            grid_workspace.cell_results,
        )
        cell_log_likelihood = np.float64(grid_workspace.cell_results[LOG_LIKELIHOOD, cell])
        log_likelihood_ratio = compute_log_marginal_likelihood(
            likelihood_grid.geometry, grid_workspace, cell_log_likelihood
        )
        redundant_count = max(len(measurements) - PARAMETERS.min_measurement_count, 0)
        cusum_drift = min(
            PARAMETERS.cusum_drift_per_sniffer * redundant_count, PARAMETERS.max_cusum_drift
        )
        llr_threshold = max(
            PARAMETERS.llr_threshold_per_sniffer
            * (len(measurements) - PARAMETERS.llr_zero_threshold_count),
            PARAMETERS.min_llr_threshold,
        )
        state["divergence_cusum"] = max(
            state["divergence_cusum"] + log_likelihood_ratio - cusum_drift, 0.0
        )
        if state["divergence_cusum"] > PARAMETERS.cusum_threshold:
            area_m2 = likelihood_grid.area_per_sniffer_m2
            inflate_covariance(mixture, PARAMETERS.divergence_variance_fraction * area_m2)
            state["divergence_cusum"], kind = 0.0, GRID_UPDATE
            reinitialization_probability = PARAMETERS.divergence_reinitialization_probability
        elif log_likelihood_ratio > llr_threshold or not _prepare_ukf_observations(
            likelihood_grid, workspace, state, position, gain, measurements, scan
        ):
            kind = GRID_UPDATE
    return UpdateSelection(kind, elapsed_s, scan, 0, reinitialization_probability, gain, flat_prior)


@routine
def get_reset_gain(likelihood_grid: LikelihoodGrid) -> GainEstimate:
    """Return the prior that replaces a gain estimated outside the building or from weak bursts.

    Wall attenuation is indistinguishable from low transmit power, so a gain estimated outside
    would keep the track outside.
    """
    return GainEstimate(0.0, 2 * likelihood_grid.gain_variance)


@routine
def get_floor_radio_map(likelihood_grid: LikelihoodGrid, state: ImmStateArray) -> FloorRadioMap:
    geometry = likelihood_grid.geometry
    node_cells = geometry.nearest_cell[get_layer_floor(int(state["layer"]))]
    return FloorRadioMap(likelihood_grid.cells.rssi_dbm, node_cells, geometry.grid.step_m)


@routine
def _prepare_ukf_observations(
    likelihood_grid: LikelihoodGrid,
    workspace: UkfWorkspace,
    state: ImmStateArray,
    position: Gaussian2D,
    gain: GainEstimate,
    measurements: MeasurementArray,
    scan: Scan,
) -> bool:
    """Return whether the UKF applies to this burst, and if so fill in `workspace.observations`.

    The noise is a two-piece Student's t, which one step of iteratively reweighted least squares
    replaces by the Gaussian with the same log-likelihood gradient. For a standardised residual r
    and nu degrees of freedom, its variance is (nu * scale^2 + r^2) / (nu + 1).
    """
    if (
        len(measurements) < PARAMETERS.min_measurement_count
        or state["alternate_probability"] > PARAMETERS.max_ukf_alternate_probability
        or not position.var_x + position.var_y
        < PARAMETERS.max_ukf_variance_fraction * likelihood_grid.area_per_sniffer_m2
    ):
        return False
    radio_map = get_floor_radio_map(likelihood_grid, state)
    stencil = compute_stencil(radio_map, position.x_m, position.y_m)
    tables, observations = likelihood_grid.cells, workspace.observations

    # First pass: the residuals, and the weighted least-squares correction of the gain.
    strongest_index, weighted_residual_sum, gain_precision = 0, 0.0, 1 / gain.variance
    for m in range(len(measurements)):
        sniffer, rssi_dbm = measurements[m]["sniffer"], measurements[m]["rssi"]
        residual_db = rssi_dbm - gain.mean_db - interpolate_table(tables.rssi_dbm, sniffer, stencil)
        inverse_std = interpolate_table(tables.inverse_std, sniffer, stencil)
        inverse_std *= math.sqrt(compute_precision_factor(measurements[m]["readings"]))
        observations[m, _RESIDUAL_DB], observations[m, _INVERSE_STD] = residual_db, inverse_std
        weighted_residual_sum += scan.weight * inverse_std**2 * residual_db
        gain_precision += scan.weight * inverse_std**2
        strongest_index = m if rssi_dbm > measurements[strongest_index]["rssi"] else strongest_index

    # Second pass: the equivalent Gaussian of each measurement.
    for m in range(len(measurements)):
        inverse_std = observations[m, _INVERSE_STD]
        corrected_db = observations[m, _RESIDUAL_DB] - weighted_residual_sum / gain_precision
        standardized = corrected_db * inverse_std - RESIDUAL_MODE
        scale_squared = (RESIDUAL_SCALE_ABOVE if standardized > 0 else RESIDUAL_SCALE_BELOW) ** 2
        variance = (DEGREES_OF_FREEDOM * scale_squared + standardized**2) / (DEGREES_OF_FREEDOM + 1)
        observations[m, OBSERVED_DBM] = measurements[m]["rssi"] - RESIDUAL_MODE / inverse_std
        observations[m, NOISE_VARIANCE] = variance / (inverse_std**2 * scan.weight)
    strongest_floor = likelihood_grid.sniffer_floor[measurements[strongest_index]["sniffer"]]
    return bool(strongest_floor == get_layer_floor(int(state["layer"])))
