"""Estimate the components of the path-loss residual: shadowing, fading, device and band gains."""

import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import minimize
from scipy.sparse.linalg import LinearOperator, cg
from scipy.spatial.distance import cdist

from probetrack.calibration.samples import Samples
from probetrack.calibration.scans import Scans, compute_group_means
from probetrack.common.records import Floats, Ints
from probetrack.radio.bands import BANDS
from probetrack.radio.model import Noise
from probetrack.radio.radio_map import DEVICE_GAIN_STD_DB
from probetrack.radio.residual import compute_correlation, compute_covariance_db2

# The weight of the default `scan_db` in its estimate, in scans.
PRIOR_SCAN_COUNT = 10
# The prior standard deviation of the logarithms of shadow_db, shadow_m and fading_db.
LOG_PRIOR_STD = 0.5
# Lower bound of the estimates: a walked survey cannot separate fading from scan noise.
MIN_STD_DB = 1.5
# Rows are subsampled to about MAX_ROWS, which is enough to estimate three parameters.
MAX_ROWS, MAX_ROWS_PER_CHUNK = 4_000, 200
BAND_PRIOR_STD_DB = 3.0


def iter_correlation_blocks(samples: Samples, noise: Noise) -> Iterator[tuple[slice, Floats]]:
    """Yield the n rows of each sniffer and floor, with their shadowing correlation (n, n)."""
    points = samples.row_points
    for rows in samples.group_by_sniffer_and_floor():
        yield (
            rows,
            compute_correlation(points.select_rows(rows), points.select_rows(rows), noise.shadow_m),
        )


def compute_row_weights(samples: Samples, noise: Noise) -> Floats:
    """Return each row's inverse variance, reduced for the shadowing that it shares, (N,).

    weight = w / (1 + shadow_db^2 * correlation @ w), with w = 1 / (fading_db^2 + scan_db^2 / n)
    for a row of n detections.
    """
    weights = np.zeros(len(samples.dbm))
    for rows, correlation in iter_correlation_blocks(samples, noise):
        independent_precision = 1 / (
            noise.fading_db**2 + noise.scan_db**2 / samples.detection_counts[rows]
        )
        weights[rows] = independent_precision / (
            1 + noise.shadow_db**2 * correlation @ independent_precision
        )
    return weights


def estimate_scan_noise_db(scans: Scans, sample_row: Ints) -> float:
    """Return the pooled standard deviation of RSSI within each (sample row, device) group.

    It is shrunk toward the default `scan_db`. `sample_row` maps the rows of `scans` to samples.
    """
    group = np.unique(sample_row << 32 | scans.device[scans.scan], return_inverse=True)[1]
    sum_of_squares = ((scans.dbm - compute_group_means(group, scans.dbm)[group]) ** 2).sum()
    degrees_of_freedom = len(group) - group.max() - 1
    variance = (sum_of_squares + PRIOR_SCAN_COUNT * Noise().scan_db ** 2) / (
        degrees_of_freedom + PRIOR_SCAN_COUNT
    )
    return float(np.clip(math.sqrt(variance), MIN_STD_DB, 20))


def fit_noise(samples: Samples, residuals_db: Floats, prior: Noise) -> Noise:
    """Return the MAP estimate of shadow_db, shadow_m and fading_db, by Nelder-Mead.

    Maximises the Gaussian-process marginal likelihood of `residuals_db` (N,), under a log-normal
    prior about `prior`: the cost of each chunk is r' K^-1 r / 2 + log|K| / 2.
    """
    xy_m, chunks = samples.row_points.xy_m, []
    stride = len(residuals_db) // MAX_ROWS + 1
    for rows in list(samples.group_by_sniffer_and_floor())[::stride]:
        chunk_count = (rows.stop - rows.start) // MAX_ROWS_PER_CHUNK + 1
        for chunk in np.array_split(np.r_[rows], chunk_count):
            chunks.append(
                (
                    cdist(xy_m[chunk], xy_m[chunk]),
                    samples.detection_counts[chunk],
                    residuals_db[chunk],
                )
            )
    log_prior_mean = np.log([prior.shadow_db, prior.shadow_m, prior.fading_db])

    def build_noise(log_parameters: Floats) -> Noise:
        shadow_db, shadow_m, fading_db = np.exp(log_parameters).round(3).tolist()
        return Noise(
            shadow_db=shadow_db, shadow_m=shadow_m, fading_db=fading_db, scan_db=prior.scan_db
        )

    def compute_negative_log_posterior(log_parameters: Floats) -> float:
        noise = build_noise(log_parameters)
        cost = (((log_parameters - log_prior_mean) / LOG_PRIOR_STD) ** 2).sum() / 2
        for distance_m, detection_counts, chunk_residuals_db in chunks:
            covariance = compute_covariance_db2(
                np.exp(-distance_m / noise.shadow_m), detection_counts, noise
            )
            factor = cholesky(covariance, lower=True, check_finite=False)
            whitened = solve_triangular(factor, chunk_residuals_db, lower=True, check_finite=False)
            cost += whitened @ whitened / 2 + np.log(factor.diagonal()).sum()
        return float(cost)

    bounds = np.log([(MIN_STD_DB, 20), (1, 100), (MIN_STD_DB, 20)])
    simplex = np.clip(log_prior_mean, bounds[:, 0], bounds[:, 1] - 0.5) + 0.4 * np.eye(4, 3, -1)
    result = minimize(
        compute_negative_log_posterior,
        simplex[0],
        method="Nelder-Mead",
        bounds=bounds.tolist(),
        options={"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.5, "maxfev": 60},
    )
    return build_noise(result.x)


def fit_offsets(
    scans: Scans, sample_row: Ints, samples: Samples, predicted_dbm: Floats, noise: Noise
) -> tuple[Floats, Floats]:
    """Return the gain in dB of each device and of each band that remains in `scans`.

    Generalised least squares with Gaussian priors: (X' C^-1 X + prior precision) g = X' C^-1 r,
    solved by conjugate gradients. C includes the shadowing, so a phone that was only carried
    through a shadowed area does not get a low gain. `predicted_dbm` is (N,), by sample row.
    Device gains have zero mean, and band gains are relative to the most frequent band.
    """
    device_count = int(scans.device.max()) + 1
    design = sparse.hstack(
        [
            sparse.eye_array(device_count, format="csr")[scans.device[scans.scan]],
            sparse.eye_array(len(BANDS) + 1, len(BANDS), format="csr")[scans.band],
        ],
        format="csr",
    )
    precisions = [
        (
            rows,
            np.linalg.inv(
                compute_covariance_db2(correlation, samples.detection_counts[rows], noise)
            ),
        )
        for rows, correlation in iter_correlation_blocks(samples, noise)
    ]

    def project_values(values_db: Floats) -> Floats:
        """Return X' C^-1 values_db, from its parts between and within sample rows."""
        means_db = compute_group_means(sample_row, values_db)
        between = np.concatenate([precision @ means_db[rows] for rows, precision in precisions])
        within = (values_db - means_db[sample_row]) / noise.scan_db**2
        projected: Floats = design.T @ (within + (between / samples.detection_counts)[sample_row])
        return projected

    prior_std_db = np.append(
        np.full(device_count, DEVICE_GAIN_STD_DB), np.full(len(BANDS), BAND_PRIOR_STD_DB)
    )
    target, size = project_values(scans.dbm - predicted_dbm[sample_row]), len(prior_std_db)
    row_counts = np.maximum(np.bincount(design.indices, minlength=size), 1)
    for _ in range(2):
        operator = LinearOperator(
            (size, size),
            lambda vector: project_values(design @ vector) + vector / prior_std_db**2,
            dtype=np.float64,
        )
        gains_db = cg(
            operator, target, rtol=1e-3, maxiter=60, M=sparse.diags_array(1 / row_counts)
        )[0]
        # Re-estimate the device prior (empirical Bayes): many walks by one phone have equal gains.
        sum_of_squares = (gains_db[:device_count] ** 2).sum() + 2 * DEVICE_GAIN_STD_DB**2
        prior_std_db[:device_count] = math.sqrt(sum_of_squares / (device_count + 2))
    device_db, band_db = gains_db[:device_count], gains_db[device_count:]
    band_counts = np.bincount(scans.band, minlength=len(BANDS))[: len(BANDS)]
    if band_counts.any():
        band_db = np.where(band_counts > 0, band_db - band_db[band_counts.argmax()], 0)
    return device_db - device_db.mean(), band_db
