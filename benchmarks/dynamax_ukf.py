"""The UKF of benchmarks/kernels.py on dynamax: `dynamax_ukf.py INPUT.npz OUTPUT.npz`."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, UKFHyperParams, unscented_kalman_filter

inputs = dict(np.load(sys.argv[1]))
(
    velocity_to_position_s,
    velocity_decay,
    position_variance,
    cross_covariance,
    velocity_variance,
    gain_variance,
) = inputs["motion"]
# The state is (x, y, gain, velocity x, velocity y).
transition, process_noise = np.eye(5), np.diag([0, 0, gain_variance, 0, 0])
for axis_block in (np.ix_([0, 3], [0, 3]), np.ix_([1, 4], [1, 4])):
    transition[axis_block] = [[1, velocity_to_position_s], [0, velocity_decay]]
    process_noise[axis_block] = [
        [position_variance, cross_covariance],
        [cross_covariance, velocity_variance],
    ]
map_dbm, step_m = jnp.asarray(inputs["map_dbm"]), float(inputs["step_m"])
row_count, column_count, sniffer_count = map_dbm.shape


def predict_rssi_dbm(state):
    """Interpolate the radio map bilinearly, and add the gain."""
    position_m, gain_db = state[:2], state[2]
    grid_coordinates = jnp.clip(
        position_m / step_m, 0, jnp.array([column_count, row_count]) - 1.0001
    )
    (column, row), (x_fraction, y_fraction) = grid_coordinates.astype(int), grid_coordinates % 1
    south = map_dbm[row, column] * (1 - x_fraction) + map_dbm[row, column + 1] * x_fraction
    north = map_dbm[row + 1, column] * (1 - x_fraction) + map_dbm[row + 1, column + 1] * x_fraction
    return south + (north - south) * y_fraction + gain_db


@jax.jit
@jax.vmap
def compute_final_means(initial_mean, rssi_dbm):
    model = ParamsNLGSSM(
        initial_mean=initial_mean,
        initial_covariance=jnp.asarray(inputs["covariance"]),
        dynamics_function=lambda state: jnp.asarray(transition) @ state,
        dynamics_covariance=jnp.asarray(process_noise),
        emission_function=predict_rssi_dbm,
        emission_covariance=float(inputs["noise_variance_db2"]) * jnp.eye(sniffer_count),
    )
    sigma_point_parameters = UKFHyperParams(alpha=1.0, beta=2, kappa=-2)
    posterior = unscented_kalman_filter(
        model, rssi_dbm, sigma_point_parameters, output_fields=["predicted_means"]
    )
    return posterior.predicted_means[-1]


arguments = jnp.asarray(inputs["initial_means"]), jnp.asarray(inputs["rssi_dbm"])
# The first run includes compilation.
durations_s = []
for _ in range(4):
    started_s = time.process_time()
    means = compute_final_means(*arguments).block_until_ready()
    durations_s.append(time.process_time() - started_s)
np.savez(sys.argv[2], means=means, duration_s=min(durations_s[1:]))
