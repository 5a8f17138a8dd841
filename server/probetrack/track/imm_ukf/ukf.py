"""The predict and update steps of the unscented Kalman filter (UKF).

The state is (x, y, gain, velocity x, velocity y), in metres, dB and metres per second. The
measurement model is z_s = radio_map_s(x, y) + gain + noise, for each sniffer s of a burst.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from probetrack.common.jit import routine
from probetrack.common.records import Floats, Ints, MeasurementArray
from probetrack.track.imm_ukf.parameters import PARAMETERS

STATE_SIZE = 5
X, Y, GAIN, VX, VY = range(STATE_SIZE)
# The columns of an observations array.
OBSERVED_DBM, NOISE_VARIANCE = range(2)
# Van der Merwe's scaled sigma points. These values put them sqrt(3) standard deviations out.
ALPHA, BETA, KAPPA = 1.0, 2.0, 3.0 - STATE_SIZE
SCRATCH_ROW_COUNT = 2 * STATE_SIZE + 2
# Covariances are stored in single precision, so they can be slightly indefinite.
_MIN_CHOLESKY_PIVOT = 1e-12

# The south-west, south-east, north-west and north-east cells around a point, then the point's
# fractional x and y offsets between them.
type BilinearStencil = tuple[int, int, int, int, float, float]


class SigmaPointScheme(NamedTuple):
    offset_stds: float  # the distance from the mean, in standard deviations
    curvature_weight: float  # the weight of the radio map's second differences


UNSCENTED = SigmaPointScheme(math.sqrt(3.0), 1.0)
# A central-difference Jacobian with no second-order term, which makes the filter an EKF.
LINEARIZED = SigmaPointScheme(0.01, 0.0)


class MotionStep(NamedTuple):
    """The transition F and process noise Q of one time step, the same on both axes.

    For one axis's (position, velocity), F = [[1, velocity_to_position_s], [0, velocity_decay]] and
    Q = [[position_variance, cross_covariance], [cross_covariance, velocity_variance]].
    """

    velocity_to_position_s: float
    velocity_decay: float
    position_variance: float
    cross_covariance: float
    velocity_variance: float
    gain_variance: float  # the gain is a random walk


class FloorRadioMap(NamedTuple):
    """The radio map of one floor. Positions are relative to the grid's origin."""

    rssi_dbm: Floats  # (sniffers, cells)
    node_cells: Ints  # (rows, columns) the cell nearest to each grid node
    step_m: float


@routine
def compute_motion_step(
    elapsed_s: float, velocity_std_m_s: float, correlation_time_s: float
) -> MotionStep:
    """Discretise an integrated Ornstein-Uhlenbeck process exactly.

    With tau = `correlation_time_s` and sigma = `velocity_std_m_s`, the velocity follows
    dv = -v / tau * dt + sigma * sqrt(2 / tau) * dW.
    """
    tau_s = correlation_time_s
    decayed_fraction = -math.expm1(-elapsed_s / tau_s)
    variance = velocity_std_m_s**2
    return MotionStep(
        tau_s * decayed_fraction,
        1 - decayed_fraction,
        variance * tau_s * (2 * elapsed_s - tau_s * decayed_fraction * (2 + decayed_fraction)),
        variance * tau_s * decayed_fraction**2,
        variance * decayed_fraction * (2 - decayed_fraction),
        PARAMETERS.gain_drift_db2_per_s * elapsed_s,
    )


@routine
def predict_state(mean: Floats, covariance: Floats, step: MotionStep) -> None:
    """Apply the Kalman prediction in place: mean = F mean, covariance = F covariance F' + Q.

    The motion is linear, so the unscented transform would give exactly this result.
    Shapes: mean (STATE_SIZE,), covariance (STATE_SIZE, STATE_SIZE).
    """
    for position in range(2):
        velocity = position + VX
        mean[position] += step.velocity_to_position_s * mean[velocity]
        mean[velocity] *= step.velocity_decay
        for j in range(STATE_SIZE):
            covariance[position, j] += step.velocity_to_position_s * covariance[velocity, j]
            covariance[velocity, j] *= step.velocity_decay
        for j in range(STATE_SIZE):
            covariance[j, position] += step.velocity_to_position_s * covariance[j, velocity]
            covariance[j, velocity] *= step.velocity_decay
        covariance[position, position] += step.position_variance
        covariance[position, velocity] += step.cross_covariance
        covariance[velocity, position] += step.cross_covariance
        covariance[velocity, velocity] += step.velocity_variance
    covariance[GAIN, GAIN] += step.gain_variance


@routine
def compute_stencil(radio_map: FloorRadioMap, x_m: float, y_m: float) -> BilinearStencil:
    """Return the bilinear interpolation stencil of a point, which is clamped to the grid."""
    node_cells = radio_map.node_cells
    x_steps = np.float64(min(max(0.0, x_m / radio_map.step_m), node_cells.shape[1] - 1.000001))
    y_steps = np.float64(min(max(0.0, y_m / radio_map.step_m), node_cells.shape[0] - 1.000001))
    column, row = int(x_steps), int(y_steps)
    return (
        node_cells[row, column],
        node_cells[row, column + 1],
        node_cells[row + 1, column],
        node_cells[row + 1, column + 1],
        x_steps - column,
        y_steps - row,
    )


@routine
def interpolate_table(table: Floats, sniffer: Any, stencil: BilinearStencil) -> Any:
    """Interpolate `table` (sniffers, cells) bilinearly. `sniffer` is an index or an index array."""
    south_west, south_east, north_west, north_east, x_fraction, y_fraction = stencil
    # Unsigned indexes let numba omit its check for negative ones.
    row = np.uint32(sniffer)
    south = (
        table[row, np.uint32(south_west)] * (1 - x_fraction)
        + table[row, np.uint32(south_east)] * x_fraction
    )
    north = (
        table[row, np.uint32(north_west)] * (1 - x_fraction)
        + table[row, np.uint32(north_east)] * x_fraction
    )
    return south + (north - south) * y_fraction


@routine
def update_state(
    mean: Floats,
    covariance: Floats,
    radio_map: FloorRadioMap,
    scheme: SigmaPointScheme,
    measurements: MeasurementArray,
    observations: Floats,
    scratch: Floats,
) -> float:
    """Apply the UKF measurement update in place, and return the burst's log-likelihood.

    The log-likelihood omits a term that depends only on the measurement noise R.

    Only two columns of the covariance's Cholesky factor L change the position, so the predicted
    measurements at the sigma points vary in five directions: two slopes, the gain and two
    curvatures. With those as the columns of A (measurements, 5), the innovation covariance is
    S = R + A A'. The Woodbury identity replaces the inverse of S by that of the 5 x 5 information
    matrix N = I + A' R^-1 A. With L3 = L with its last two columns zeroed, and innovation v:

        mean += L3 N^-1 A' R^-1 v
        covariance += L3 (N^-1 - I) L3'

    Shapes: observations (at least measurements, 2), scratch (SCRATCH_ROW_COUNT, STATE_SIZE).
    """
    factor, information = scratch[:STATE_SIZE], scratch[STATE_SIZE : 2 * STATE_SIZE]
    information_vector, design_row = scratch[-2], scratch[-1]
    for i in range(STATE_SIZE):
        information_vector[i] = 0.0
        for j in range(STATE_SIZE):
            factor[i, j] = covariance[i, j]
            information[i, j] = i == j
    _factorize_cholesky(factor, GAIN + 1)

    # The sigma points along columns 0 and 1 of L.
    x_m, y_m, offset = mean[X], mean[Y], scheme.offset_stds
    center = compute_stencil(radio_map, x_m, y_m)
    plus_0 = compute_stencil(radio_map, x_m + offset * factor[X, 0], y_m + offset * factor[Y, 0])
    minus_0 = compute_stencil(radio_map, x_m - offset * factor[X, 0], y_m - offset * factor[Y, 0])
    plus_1 = compute_stencil(radio_map, x_m, y_m + offset * factor[Y, 1])
    minus_1 = compute_stencil(radio_map, x_m, y_m - offset * factor[Y, 1])

    # Accumulate N, A' R^-1 v and v' R^-1 v, one row of A at a time.
    map_dbm, mahalanobis_squared = radio_map.rssi_dbm, 0.0
    for m in range(len(measurements)):
        sniffer = measurements[m]["sniffer"]
        center_dbm = interpolate_table(map_dbm, sniffer, center)
        plus_0_dbm = interpolate_table(map_dbm, sniffer, plus_0)
        minus_0_dbm = interpolate_table(map_dbm, sniffer, minus_0)
        plus_1_dbm = interpolate_table(map_dbm, sniffer, plus_1)
        minus_1_dbm = interpolate_table(map_dbm, sniffer, minus_1)
        curvature_0_db = scheme.curvature_weight * ((plus_0_dbm + minus_0_dbm) / 2 - center_dbm)
        curvature_1_db = scheme.curvature_weight * ((plus_1_dbm + minus_1_dbm) / 2 - center_dbm)
        design_row[0] = (plus_0_dbm - minus_0_dbm) / (2 * offset) + factor[GAIN, 0]
        design_row[1] = (plus_1_dbm - minus_1_dbm) / (2 * offset) + factor[GAIN, 1]
        design_row[2] = factor[GAIN, 2]
        # The sigma point weights give the curvatures' sum and difference variances 5/18 and 1/6.
        design_row[3] = (curvature_0_db + curvature_1_db) * math.sqrt(5 / 18)
        design_row[4] = (curvature_0_db - curvature_1_db) * math.sqrt(1 / 6)
        center_residual_db = observations[m, OBSERVED_DBM] - center_dbm
        innovation_db = center_residual_db - (curvature_0_db + curvature_1_db) / 3 - mean[GAIN]
        precision = 1 / observations[m, NOISE_VARIANCE]
        mahalanobis_squared += precision * innovation_db**2
        for i in range(STATE_SIZE):
            information_vector[i] += precision * design_row[i] * innovation_db
            for j in range(i + 1):
                information[i, j] += precision * design_row[i] * design_row[j]
    _factorize_cholesky(information, STATE_SIZE)

    sqrt_determinant = 1.0
    for i in range(STATE_SIZE):
        for j in range(STATE_SIZE):
            for k in range(GAIN + 1):
                covariance[i, j] -= factor[i, k] * factor[j, k]
    # Forward substitution with N's factor whitens both L3 and the information vector. Their
    # product is then the Kalman correction.
    for k in range(STATE_SIZE):
        inverse_pivot = 1 / information[k, k]
        sqrt_determinant *= information[k, k]
        for j in range(k):
            information_vector[k] -= information[k, j] * information_vector[j]
        information_vector[k] *= inverse_pivot
        mahalanobis_squared -= information_vector[k] ** 2
        for i in range(STATE_SIZE):
            remainder = factor[i, k] if k <= GAIN else 0.0
            for j in range(k):
                remainder -= information[k, j] * factor[i, j]
            factor[i, k] = remainder * inverse_pivot
            mean[i] += factor[i, k] * information_vector[k]
    for i in range(STATE_SIZE):
        for j in range(STATE_SIZE):
            for k in range(STATE_SIZE):
                covariance[i, j] += factor[i, k] * factor[j, k]
    return -mahalanobis_squared / 2 - math.log(sqrt_determinant)


@routine
def _factorize_cholesky(matrix: Floats, column_count: int) -> None:
    """Overwrite the first `column_count` columns with those of the lower Cholesky factor.

    A LAPACK call is slower than this loop for a 5 x 5 matrix.
    """
    for j in range(column_count):
        for i in range(STATE_SIZE):
            remainder = matrix[i, j]
            for k in range(j):
                remainder -= matrix[i, k] * matrix[j, k]
            if i < j:
                element = 0.0
            elif i == j:
                element = math.sqrt(max(remainder, _MIN_CHOLESKY_PIVOT))
            else:
                element = remainder / matrix[j, j]
            matrix[i, j] = element
