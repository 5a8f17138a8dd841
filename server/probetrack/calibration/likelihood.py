"""The likelihood of each scan at each cell, as matrix products that need no JIT compilation."""

from typing import NamedTuple

import numpy as np

from probetrack.common.records import Floats
from probetrack.radio.building import Points
from probetrack.radio.signal_field import Prediction

# Subtracted from RSSI, so that its square keeps its precision in float32.
ORIGIN_DBM = -70.0


class ScanLikelihood(NamedTuple):
    """For T scans and C cells, both (T, C)."""

    log_likelihood: Floats
    gain_db: Floats  # the MAP estimate of the device's gain, given the cell


def compute_scan_likelihood(
    rssi_dbm: Floats, prediction: Prediction, noise_db: float, gain_std_db: float | Floats
) -> ScanLikelihood:
    """Return the Gaussian likelihood with missed detections, marginalised over the device's gain.

    With residual r, precision w and detection probability p at each sniffer, up to a constant,

        log L = sum_detected(log(p sqrt(w)) - w r^2 / 2) + sum_missed(log(1 - p))
                + (b^2 / a - log a) / 2,

    where a = sum_detected(w) + 1 / gain_std_db^2 and b = sum_detected(w r). The gain is b / a.
    `rssi_dbm` is (T, S), NaN for a missed detection. `gain_std_db` is a scalar or (T, 1).
    """
    detected = np.isfinite(rssi_dbm).astype(np.float32)
    rssi_db = np.nan_to_num(rssi_dbm - ORIGIN_DBM).astype(np.float32)
    mean_db = prediction.dbm - ORIGIN_DBM
    precision = 1 / (noise_db**2 + prediction.std_db**2)
    log_miss = np.log1p(-prediction.detection_probability)
    log_detection = np.log(prediction.detection_probability * np.sqrt(precision))
    # r^2 is expanded in powers of the RSSI, so that the sum over sniffers is one matrix product.
    constant_term = log_detection - log_miss - precision * mean_db**2 / 2
    log_likelihood = np.hstack([detected, rssi_db, -(rssi_db**2) / 2]) @ np.vstack(
        [constant_term, precision * mean_db, precision]
    )
    weighted_residual = np.hstack([rssi_db, -detected]) @ np.vstack(
        [precision, precision * mean_db]
    )
    gain_precision = detected @ precision + np.asarray(gain_std_db, np.float32) ** -2
    gain_db = weighted_residual / gain_precision
    log_likelihood += (
        log_miss.sum(axis=0) + (weighted_residual * gain_db - np.log(gain_precision)) / 2
    )
    return ScanLikelihood(log_likelihood, gain_db)


def compute_posterior(log_likelihood: Floats, prior: Floats) -> Floats:
    """Apply Bayes' rule. Shapes: log_likelihood (T, C) and prior (C,) give (T, C)."""
    peak = log_likelihood.max(axis=1, keepdims=True)
    weight = np.exp(np.maximum(log_likelihood - peak, -40)) * prior.astype(np.float32)
    posterior: Floats = weight / weight.sum(axis=1, keepdims=True)
    return posterior


def estimate_positions(posterior: Floats, cells: Points) -> Points:
    """Return the mean of each row of `posterior` (T, C) on its most probable floor."""
    floor_one_hot = np.eye(cells.floor.max() + 1, dtype=np.float32)[cells.floor]
    floor = (posterior @ floor_one_hot).argmax(axis=1)
    weight = posterior * (cells.floor == floor[:, np.newaxis])
    x_m, y_m = (weight @ cells.xy_m).T / weight.sum(axis=1)
    return Points(x_m, y_m, floor)
