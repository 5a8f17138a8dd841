"""The default tracker: an IMM of UKFs, with a grid update where the prior is too wide for a UKF."""

from probetrack.common.jit import lean_kernel, routine
from probetrack.common.records import (
    METHODS,
    Bools,
    BurstArray,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.fingerprint import FINGERPRINT, inflate_radius_m, write_position
from probetrack.locate.layers import get_layer_floor
from probetrack.locate.likelihood_grid import LikelihoodGrid, get_likelihood_grid
from probetrack.locate.posterior import evaluate_selected_blocks, find_nearest_cell
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.imm_ukf.grid_update import (
    apply_wall_penalty,
    match_mode_moments,
    select_layer_hypothesis,
    select_predicted_blocks,
)
from probetrack.track.imm_ukf.imm import (
    IMM_STATE,
    MODE_COUNT,
    STATIONARY,
    STORED_IMM_STATE,
    ImmStateArray,
    combine_modes,
    compute_mode_motion,
    mix_modes,
    store_mixture,
    update_mode_probabilities,
)
from probetrack.track.imm_ukf.parameters import PARAMETERS
from probetrack.track.imm_ukf.ukf import UNSCENTED, SigmaPointScheme, predict_state, update_state
from probetrack.track.imm_ukf.update_selection import (
    INITIALIZE,
    PREDICT_ONLY,
    UKF_UPDATE,
    UkfWorkspace,
    UpdateSelection,
    allocate_ukf_workspace,
    get_floor_radio_map,
    select_update,
)
from probetrack.track.tracker import AssignedBursts, TrackStateArray


class UkfTracker:
    """The `ukf` method. For each burst: mix, predict, select an update, update, and combine."""

    state_dtype = STORED_IMM_STATE
    method_index = METHODS.index("ukf")
    sigma_point_scheme = UNSCENTED

    def __init__(self, context: TrackingContext) -> None:
        self._context = context

    def update(
        self, states: TrackStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        likelihood_grid = get_likelihood_grid(self._context, assigned.online_mask, coarse=True)
        bursts, measurements = assigned.bursts
        _track_bursts(
            likelihood_grid,
            allocate_ukf_workspace(likelihood_grid),
            self.sigma_point_scheme,
            self.method_index,
            states.view(IMM_STATE),
            bursts,
            measurements,
            assigned.state_indexes,
            assigned.is_new_track,
            positions,
        )


@lean_kernel
def _track_bursts(
    likelihood_grid: LikelihoodGrid,
    workspace: UkfWorkspace,
    scheme: SigmaPointScheme,
    method_index: int,
    states: ImmStateArray,
    bursts: BurstArray,
    all_measurements: MeasurementArray,
    state_indexes: Ints,
    is_new_track: Bools,
    positions: PositionArray,
) -> None:
    mixture, grid = workspace.mixture, likelihood_grid.geometry.grid
    for i in range(len(bursts)):
        state, burst = states[state_indexes[i]], bursts[i]
        time = burst["time"]
        measurements = all_measurements[burst["first"] : burst["first"] + burst["count"]]
        if not is_new_track[i]:
            elapsed_s = max(time - state["time"], 0.0)
            mix_modes(state, grid, elapsed_s, mixture)
            for k in range(MODE_COUNT):
                step = compute_mode_motion(k, elapsed_s)
                predict_state(mixture.mean[k], mixture.covariance[k], step)
        selection = select_update(
            likelihood_grid, workspace, state, is_new_track[i], time, measurements
        )
        if selection.kind == UKF_UPDATE:
            radio_map = get_floor_radio_map(likelihood_grid, state)
            for k in range(MODE_COUNT):
                workspace.mode_log_likelihoods[k] = update_state(
                    mixture.mean[k],
                    mixture.covariance[k],
                    radio_map,
                    scheme,
                    measurements,
                    workspace.observations,
                    workspace.scratch,
                )
        finish_update(
            likelihood_grid, workspace, state, selection, measurements, method_index, positions[i]
        )


@routine
def finish_update(
    likelihood_grid: LikelihoodGrid,
    workspace: UkfWorkspace,
    state: ImmStateArray,
    selection: UpdateSelection,
    measurements: MeasurementArray,
    method_index: int,
    position_row: PositionArray,
) -> None:
    """Apply the grid update, store the mixture in `state`, and write `position_row`.

    After a UKF update, which has used the RSSI, the grid update adds only the floor plan and
    which sniffers detected the burst. Otherwise it uses the RSSI too.
    """
    mixture, grid_workspace = workspace.mixture, workspace.grid_workspace
    geometry, layer = likelihood_grid.geometry, int(state["layer"])
    has_track, used_ukf = selection.kind != INITIALIZE, selection.kind == UKF_UPDATE
    gain, elapsed_s, use_rssi = selection.gain, selection.elapsed_s, not used_ukf
    if used_ukf:
        update_mode_probabilities(mixture, workspace.mode_log_likelihoods)
        state["alternate_probability"] = 0.0
    if selection.kind != PREDICT_ONLY:
        if has_track:
            select_predicted_blocks(
                geometry, mixture, state, elapsed_s, used_ukf, grid_workspace.selected_blocks
            )
        stored_count = selection.scan_measurement_count
        full_scan = workspace.scan_measurements[:stored_count] if stored_count else measurements
        max_log_likelihood = evaluate_selected_blocks(
            likelihood_grid, full_scan, selection.scan, gain, use_rssi, grid_workspace
        )
        track_mass = 0.0
        if has_track:
            apply_wall_penalty(geometry, grid_workspace, mixture, layer, elapsed_s)
            track_mass = match_mode_moments(
                geometry,
                grid_workspace,
                max_log_likelihood,
                mixture,
                layer,
                gain,
                use_rssi,
                workspace.scratch,
            )
        if not used_ukf:
            select_layer_hypothesis(
                geometry, grid_workspace, max_log_likelihood, mixture, state, track_mass, selection
            )
    store_mixture(mixture, geometry.grid, state)

    position, _ = combine_modes(mixture)
    layer = int(state["layer"])
    row_method_index = method_index if used_ukf else FINGERPRINT
    write_position(likelihood_grid, layer, position, row_method_index, position_row)
    if has_track:
        # The radio map's error is common to all bursts at a position, so filtering leaves it.
        cell = find_nearest_cell(geometry, get_layer_floor(layer), position.x_m, position.y_m)
        bias_variance_m2 = likelihood_grid.bias_variance[cell]
        bias_weight = (
            PARAMETERS.bias_weight_base
            + PARAMETERS.bias_weight_stationary * mixture.probability[STATIONARY]
        ) * likelihood_grid.radius_scale**2
        radius_m = PARAMETERS.posterior_radius_scale * position_row["accuracy"]
        position_row["accuracy"] = inflate_radius_m(radius_m, bias_variance_m2, bias_weight)
