"""Batched nonlinear least squares for independent path-loss laws, each with a Gaussian prior."""

import math
from typing import NamedTuple

import numpy as np

from probetrack.common.records import Floats, Ints
from probetrack.radio.model import EXPONENT_RANGE, LOSS_RANGE_DB, POWER_RANGE_DBM
from probetrack.radio.path_loss import MIN_RANGE_M, compute_range_db

# The columns of a table of laws.
PARAMETER_COUNT = 5
X, Y, POWER, EXPONENT, FLOOR_LOSS = range(PARAMETER_COUNT)
POSITION, PATH_LOSS = slice(X, POWER), slice(POWER, PARAMETER_COUNT)
FIXED_STD = 1e-4  # a prior standard deviation that fixes a parameter at its prior mean
LOWER_BOUNDS, UPPER_BOUNDS = np.array(
    [(-np.inf, np.inf), (-np.inf, np.inf), POWER_RANGE_DBM, EXPONENT_RANGE, LOSS_RANGE_DB]
).T
MAX_ITERATIONS = 12


class Observations(NamedTuple):
    """Mean RSSI values to fit, with the device's position; all (N,)."""

    law_index: Ints
    x_m: Floats
    y_m: Floats
    up_m: Floats  # the device's height above the sniffer
    floor_crossings: Floats
    dbm: Floats  # with the walls' loss added back
    weight: Floats  # an inverse variance

    def select_rows(self, indexes: Ints) -> Observations:
        return Observations(self.law_index[indexes], *(column[indexes] for column in self[1:]))


def evaluate_laws(laws: Floats, rows: Observations) -> Floats:
    """Return each row's predicted RSSI in dBm, (N,), from `laws` (L, 5)."""
    x_m, y_m, power_dbm, exponent, floor_loss_db = laws[rows.law_index].T
    ranges_db = compute_range_db(rows.x_m - x_m, rows.y_m - y_m, rows.up_m)
    dbm: Floats = power_dbm - exponent * ranges_db - floor_loss_db * rows.floor_crossings
    return dbm


def compute_cost(laws: Floats, rows: Observations, prior_mean: Floats, prior_std: Floats) -> Floats:
    """Return twice the negative log posterior of each law."""
    chi2 = np.bincount(
        rows.law_index, rows.weight * (rows.dbm - evaluate_laws(laws, rows)) ** 2, len(laws)
    )
    total: Floats = chi2 + (((laws - prior_mean) / prior_std) ** 2).sum(axis=1)
    return total


def fit_laws(
    rows: Observations, prior_mean: Floats, prior_std: Floats, initial_laws: Floats | None = None
) -> Floats:
    """Return the MAP laws (L, 5), by Gauss-Newton with backtracking and clipping to the bounds.

    Each law minimises sum(weight * (dbm - predicted)^2) + sum(((law - prior_mean) / prior_std)^2).
    """
    prior_std = np.broadcast_to(prior_std, prior_mean.shape)
    laws = (prior_mean if initial_laws is None else initial_laws).copy()
    best_cost, step_size = compute_cost(laws, rows, prior_mean, prior_std), np.ones((len(laws), 1))
    for _ in range(MAX_ITERATIONS):
        step = _compute_gauss_newton_step(laws, rows, prior_mean, prior_std)
        candidate = np.clip(laws + step_size * step, LOWER_BOUNDS, UPPER_BOUNDS)
        cost_reduction = best_cost - compute_cost(candidate, rows, prior_mean, prior_std)
        is_better = cost_reduction > 0
        laws[is_better], best_cost[is_better] = (
            candidate[is_better],
            (best_cost - cost_reduction)[is_better],
        )
        step_size = np.where(is_better[:, np.newaxis], np.minimum(2 * step_size, 1), step_size / 3)
        if np.abs(cost_reduction).max(initial=0) < 0.01:
            break
    return laws


def _compute_gauss_newton_step(
    laws: Floats, rows: Observations, prior_mean: Floats, prior_std: Floats
) -> Floats:
    """Solve (J' W J + P) step = J' W r + P (prior_mean - laws), where P = diag(prior_std^-2)."""
    east_m, north_m = rows.x_m - laws[rows.law_index, X], rows.y_m - laws[rows.law_index, Y]
    range_m2 = np.maximum(east_m**2 + north_m**2 + rows.up_m**2, MIN_RANGE_M**2)
    position_factor = 10 / math.log(10) * laws[rows.law_index, EXPONENT] / range_m2
    jacobian = [
        position_factor * east_m,
        position_factor * north_m,
        np.ones_like(position_factor),
        -5 * np.log10(range_m2),
        -rows.floor_crossings,
    ]
    residual_db = rows.dbm - evaluate_laws(laws, rows)
    hessian = np.zeros((len(laws), PARAMETER_COUNT, PARAMETER_COUNT))
    gradient = (prior_mean - laws) / prior_std**2
    for i, derivative in enumerate(jacobian):
        weighted = rows.weight * derivative
        gradient[:, i] += np.bincount(rows.law_index, weighted * residual_db, len(laws))
        for j in range(i + 1):
            products = np.bincount(rows.law_index, weighted * jacobian[j], len(laws))
            hessian[:, i, j] = hessian[:, j, i] = products
        hessian[:, i, i] += prior_std[:, i] ** -2.0
    return np.linalg.solve(hessian, gradient[..., np.newaxis])[..., 0]
