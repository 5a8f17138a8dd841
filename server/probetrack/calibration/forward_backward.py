"""Forward-backward smoothing of unlabelled tracks over coarse cells, for all tracks at once."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from probetrack.calibration.scans import Scans
from probetrack.common.records import Floats, Ints
from probetrack.radio.building import Points

# Scans within one interval of this length form one step. Their errors are correlated, so n of
# them count as 1 + EXTRA_SCAN_WEIGHT * (n - 1).
STEP_S = 2.0
EXTRA_SCAN_WEIGHT = 0.3
# The time between steps is quantised to GAPS_S. A gap above MAX_GAP_S starts a new track.
GAPS_S, MAX_GAP_S = np.array([2.0, 8.0, 30.0]), 90.0
MAX_STEPS_PER_TRACK = 64
SPEED_M_S = 0.6
# The mean time that a device stays in one mode: stationary or moving.
MODE_DURATION_S = 60.0
MOVING_MODE = 1
# The probability of a jump to any cell, such as one on another floor.
JUMP_PROBABILITY = 1e-4


class ForwardBackwardSmoother:
    """A hidden Markov model whose state is (mode, cell). Mode 0 is stationary, and 1 is moving.

    With transition matrix A and likelihood L: forward[t] = (forward[t - 1] A) * L[t],
    backward[t - 1] = A (backward[t] * L[t]), and the posterior is proportional to their product.
    """

    def __init__(self, scans: Scans, cells: Points, prior: Floats) -> None:
        self._jump_prior = prior.astype(np.float32)
        is_new_device = np.diff(scans.device, prepend=-1) != 0
        starts_track = is_new_device | (np.diff(scans.time, prepend=0) > MAX_GAP_S)
        track_start_time = scans.time[starts_track][np.cumsum(starts_track) - 1]
        interval = (scans.time - track_start_time) // STEP_S
        starts_step = starts_track | (np.diff(interval, prepend=0) != 0)
        self.step_of_scan: Ints = np.cumsum(starts_step) - 1

        step_sizes = np.bincount(self.step_of_scan)[self.step_of_scan]
        weight = ((1 + EXTRA_SCAN_WEIGHT * (step_sizes - 1)) / step_sizes).astype(np.float32)
        self._scan_weights = sparse.csr_array((weight, (self.step_of_scan, np.arange(len(weight)))))

        is_first_step = starts_track[starts_step]
        first_step = np.flatnonzero(is_first_step)[np.cumsum(is_first_step) - 1]
        index_in_track = (np.arange(starts_step.sum()) - first_step) % MAX_STEPS_PER_TRACK
        gap_s = np.diff(scans.time[starts_step], prepend=0)
        gap_index = np.searchsorted(np.sqrt(GAPS_S[1:] * GAPS_S[:-1]), gap_s)
        # Steps with the same index in their tracks and the same gap share one matrix product.
        batch_key = index_in_track * len(GAPS_S) + gap_index
        self._batches = [
            (int(key % len(GAPS_S)), np.flatnonzero(batch_key == key))
            for key in np.unique(batch_key[index_in_track > 0])
        ]
        self._transitions = {
            gap: _build_transition_matrix(cells, prior, GAPS_S[gap]) for gap, _ in self._batches
        }

    def compute_posteriors(self, log_likelihood: Floats, prior: Floats) -> tuple[Floats, Floats]:
        """Return each step's posterior (steps, C) and log predictive likelihood (steps,).

        `log_likelihood` is (scans, C), and `prior` (C,) is the distribution at a track's start.
        """
        step_log_likelihood = self._scan_weights @ log_likelihood
        peak = step_log_likelihood.max(axis=1)
        likelihood = np.exp(np.maximum(step_log_likelihood - peak[:, np.newaxis], -25))
        likelihood = likelihood[:, np.newaxis]
        # `forward` and `backward` are (steps, modes, C).
        forward = np.repeat(likelihood * (prior / 2).astype(np.float32), 2, axis=1)
        normaliser = forward.sum(axis=(1, 2), keepdims=True)
        forward /= normaliser
        for gap_index, steps in self._batches:
            predicted = _mix_modes(forward[steps - 1], gap_index)
            predicted[:, MOVING_MODE] = predicted[:, MOVING_MODE] @ self._transitions[gap_index]
            updated = (predicted + JUMP_PROBABILITY * self._jump_prior) * likelihood[steps]
            normaliser[steps] = updated.sum(axis=(1, 2), keepdims=True)
            forward[steps] = updated / normaliser[steps]
        backward = np.ones_like(forward)
        for gap_index, steps in reversed(self._batches):
            message = backward[steps] * likelihood[steps]
            message /= message.max(axis=(1, 2), keepdims=True)
            jump = JUMP_PROBABILITY * (message @ self._jump_prior).sum(axis=1)
            message[:, MOVING_MODE] = message[:, MOVING_MODE] @ self._transitions[gap_index].T
            backward[steps - 1] = _mix_modes(message, gap_index) + jump[:, np.newaxis, np.newaxis]
        posterior = np.einsum("tmc,tmc->tc", forward, backward)
        return posterior / posterior.sum(axis=1, keepdims=True), peak + np.log(normaliser.ravel())


def _mix_modes(state: Floats, gap_index: int) -> Floats:
    """Apply the symmetric two-state Markov chain to axis 1 of `state`, (steps, modes, C)."""
    switch_probability = np.float32(1 - np.exp(-2 * GAPS_S[gap_index] / MODE_DURATION_S)) / 2
    mixed: Floats = state + switch_probability * (state[:, ::-1] - state)
    return mixed


def _build_transition_matrix(cells: Points, prior: Floats, gap_s: float) -> Floats:
    """Return a Gaussian random walk over `gap_s`, weighted by `prior`, (from C, to C)."""
    distance_m2 = cdist(cells.xy_m, cells.xy_m, "sqeuclidean")
    distance_m2[cells.floor[:, np.newaxis] != cells.floor] = np.inf
    # Displacement grows sublinearly with time, because people change direction. The second term
    # keeps adjacent cells reachable in the shortest gap.
    neighbour_m2 = np.median(np.sort(distance_m2, axis=1)[:, 1 % len(prior)].clip(max=1e6))
    variance_m2 = (SPEED_M_S * gap_s**0.8) ** 2 + neighbour_m2 / 6
    weight = np.exp(np.maximum(-distance_m2 / variance_m2 / 2, -30)) * prior
    transition: Floats = (weight / weight.sum(axis=1, keepdims=True)).astype(np.float32)
    return transition
