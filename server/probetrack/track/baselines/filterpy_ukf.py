"""The default tracker with filterpy's UKF: the reference implementation for the compiled one."""

import numpy as np
from filterpy.kalman import MerweScaledSigmaPoints, UnscentedKalmanFilter

from probetrack.common.jit import lean_kernel
from probetrack.common.records import METHODS, Floats, MeasurementArray, PositionArray
from probetrack.locate.likelihood_grid import get_likelihood_grid
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.imm_ukf.imm import (
    IMM_STATE,
    MODE_COUNT,
    STORED_IMM_STATE,
    compute_mode_motion,
    mix_modes,
)
from probetrack.track.imm_ukf.tracker import finish_update
from probetrack.track.imm_ukf.ukf import (
    ALPHA,
    BETA,
    GAIN,
    KAPPA,
    NOISE_VARIANCE,
    OBSERVED_DBM,
    STATE_SIZE,
    VX,
    VY,
    FloorRadioMap,
    MotionStep,
    X,
    Y,
    compute_stencil,
    interpolate_table,
)
from probetrack.track.imm_ukf.update_selection import (
    UKF_UPDATE,
    allocate_ukf_workspace,
    get_floor_radio_map,
    select_update,
)
from probetrack.track.tracker import AssignedBursts, TrackStateArray

# Compiled entry points: a routine that is called from Python runs as Python.
_mix_modes = lean_kernel(mix_modes)
_select_update = lean_kernel(select_update)
_finish_update = lean_kernel(finish_update)


class FilterpyTracker:
    """The `ukf-filterpy` method: `UkfTracker` with `FilterpyUkf` for the predict and update."""

    state_dtype = STORED_IMM_STATE
    method_index = METHODS.index("ukf-filterpy")

    def __init__(self, context: TrackingContext) -> None:
        self._context = context
        self._ukf = FilterpyUkf()

    def update(
        self, states: TrackStateArray, assigned: AssignedBursts, positions: PositionArray
    ) -> None:
        likelihood_grid = get_likelihood_grid(self._context, assigned.online_mask, coarse=True)
        workspace = allocate_ukf_workspace(likelihood_grid)
        mixture, imm_states = workspace.mixture, states.view(IMM_STATE)
        bursts, all_measurements = assigned.bursts
        for burst, state_index, is_new_track, position_row in zip(
            bursts, assigned.state_indexes, assigned.is_new_track, positions, strict=True
        ):
            state = imm_states[state_index]
            measurements = all_measurements[burst["first"] : burst["first"] + burst["count"]]
            if not is_new_track:
                elapsed_s = max(burst["time"] - state["time"], 0.0)
                _mix_modes(state, likelihood_grid.geometry.grid, elapsed_s, mixture)
                for k in range(MODE_COUNT):
                    step = compute_mode_motion(k, elapsed_s)
                    self._ukf.predict_state(mixture.mean[k], mixture.covariance[k], step)
            selection = _select_update(
                likelihood_grid, workspace, state, is_new_track, burst["time"], measurements
            )
            if selection.kind == UKF_UPDATE:
                radio_map = get_floor_radio_map(likelihood_grid, state)
                observations = workspace.observations[: len(measurements)]
                for k in range(MODE_COUNT):
                    mean, covariance = mixture.mean[k], mixture.covariance[k]
                    workspace.mode_log_likelihoods[k] = self._ukf.update_state(
                        mean, covariance, radio_map, measurements, observations
                    )
            _finish_update(
                likelihood_grid,
                workspace,
                state,
                selection,
                measurements,
                self.method_index,
                position_row,
            )


class FilterpyUkf:
    """The textbook UKF, with the in-place interface of the functions in `imm_ukf.ukf`."""

    def __init__(self) -> None:
        self._sigma_points = MerweScaledSigmaPoints(STATE_SIZE, ALPHA, BETA, KAPPA)
        self._ukf = UnscentedKalmanFilter(
            dim_x=STATE_SIZE, dim_z=1, dt=1.0, hx=None, fx=None, points=self._sigma_points
        )

    def predict_state(self, mean: Floats, covariance: Floats, step: MotionStep) -> None:
        transition, process_noise = np.eye(STATE_SIZE), np.zeros((STATE_SIZE, STATE_SIZE))
        for axis_block in (np.ix_([X, VX], [X, VX]), np.ix_([Y, VY], [Y, VY])):
            transition[axis_block] = [[1, step.velocity_to_position_s], [0, step.velocity_decay]]
            process_noise[axis_block] = [
                [step.position_variance, step.cross_covariance],
                [step.cross_covariance, step.velocity_variance],
            ]
        process_noise[GAIN, GAIN] = step.gain_variance
        ukf = self._ukf
        ukf.x, ukf.P, ukf.Q = mean.copy(), covariance.copy(), process_noise
        ukf.predict(fx=lambda sigma_point, _: transition @ sigma_point)
        mean[:], covariance[:] = ukf.x, ukf.P

    def update_state(
        self,
        mean: Floats,
        covariance: Floats,
        radio_map: FloorRadioMap,
        measurements: MeasurementArray,
        observations: Floats,
    ) -> float:
        """Update in place, and return the log-likelihood -(v' S^-1 v + ln|S| - ln|R|) / 2."""
        sniffers, noise_variances = measurements["sniffer"], observations[:, NOISE_VARIANCE]

        def predict_rssi_dbm(sigma_point: Floats) -> Floats:
            stencil = compute_stencil(radio_map, sigma_point[X], sigma_point[Y])
            map_dbm = interpolate_table(radio_map.rssi_dbm, sniffers, stencil)
            return np.array(map_dbm + sigma_point[GAIN])

        ukf = self._ukf
        ukf.x, ukf.P = mean.copy(), covariance.copy()
        ukf.sigmas_f = self._sigma_points.sigma_points(ukf.x, ukf.P)
        ukf.update(observations[:, OBSERVED_DBM], R=np.diag(noise_variances), hx=predict_rssi_dbm)
        mean[:], covariance[:] = ukf.x, ukf.P
        log_determinant_ratio = np.linalg.slogdet(ukf.S).logabsdet - np.log(noise_variances).sum()
        return float(-(ukf.y @ ukf.SI @ ukf.y + log_determinant_ratio) / 2)
