"""Fit the detection model, and find the survey sessions in which a sniffer was offline."""

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import expit

from probetrack.calibration.samples import Samples
from probetrack.common.records import Bools, Floats
from probetrack.radio.detection import (
    MAX_DETECTION_PROBABILITY,
    REFERENCE_DBM,
    compute_detection_logits,
    compute_scan_weights,
    logits_to_probability,
)
from probetrack.radio.model import DetectionModel
from probetrack.radio.path_loss_field import Paths

# Prior standard deviations and bounds of DetectionModel's fields, in their order.
COEFFICIENT_PRIOR_STD = np.array([4.0, 0.1, 0.2, 1.0])
COEFFICIENT_BOUNDS = np.array([(-60, 60), (0.02, 2), (-5, 0), (-20, 0)])
COEFFICIENT_COUNT = len(COEFFICIENT_PRIOR_STD)
SNIFFER_LOGIT_PRIOR_STD = 1.0
# A session with no detections is an outage if more than this many were expected.
OUTAGE_MIN_EXPECTED_DETECTIONS = 25.0


def fit_detection_model(samples: Samples, paths: Paths) -> tuple[DetectionModel, Floats, Bools]:
    """Return the site-wide model, each sniffer's logit offset (S,), and an offline mask (S, P).

    `paths` lead to the P reference points. If there are outages, the fit is repeated without them.
    """
    scan_weights = compute_scan_weights(samples.scan_counts)
    detections = np.zeros(paths.dbm.shape, np.float32)
    detections[samples.sniffer, samples.point_index] = (
        samples.detection_counts * scan_weights[samples.point_index]
    )
    trials = detections.any(axis=1, keepdims=True) * samples.scan_counts * scan_weights
    model, sniffer_logits = _fit_logistic_regression(paths, detections, trials)

    session_one_hot = sparse.eye_array(samples.session.max() + 1, format="csr")[samples.session]
    expected = trials * logits_to_probability(compute_detection_logits(model, *paths))
    session_detections, session_expected, session_trials = (
        np.asarray(counts @ session_one_hot) for counts in (detections, expected, trials)
    )
    min_expected = np.maximum(OUTAGE_MIN_EXPECTED_DETECTIONS, session_trials / 3)
    is_outage = (session_detections == 0) & (session_expected > min_expected)
    is_offline = is_outage[:, samples.session]
    if is_offline.any():
        model, sniffer_logits = _fit_logistic_regression(paths, detections, trials * ~is_offline)
    return model, sniffer_logits, is_offline


def _fit_logistic_regression(
    paths: Paths, detections: Floats, trials: Floats
) -> tuple[DetectionModel, Floats]:
    """Fit a binomial logistic regression with Gaussian priors (MAP), by L-BFGS-B.

    Minimises sum(trials * softplus(logits) - detections * logits) + |z|^2 / 2, where z holds the
    coefficients and then the sniffers' offsets, as z-scores of their priors. Counts are (S, P).
    """
    prior_mean = np.array(list(DetectionModel().model_dump().values()))
    features = np.stack(
        [
            np.ones_like(detections),
            paths.dbm - REFERENCE_DBM,
            paths.ranges_db,
            paths.floor_crossings,
        ]
    ).reshape(COEFFICIENT_COUNT, -1)
    trials = trials.astype(np.float32)
    # Compensate for the frames that collisions destroy at any range.
    detections = np.minimum(detections / MAX_DETECTION_PROBABILITY, trials)

    def unpack_parameters(z_scores: Floats) -> tuple[Floats, Floats]:
        coefficients = prior_mean + COEFFICIENT_PRIOR_STD * z_scores[:COEFFICIENT_COUNT]
        return coefficients, SNIFFER_LOGIT_PRIOR_STD * z_scores[COEFFICIENT_COUNT:]

    def compute_cost_and_gradient(z_scores: Floats) -> tuple[float, Floats]:
        coefficients, sniffer_logits = unpack_parameters(z_scores)
        site_logits = (coefficients.astype(np.float32) @ features).reshape(detections.shape)
        logits = site_logits + sniffer_logits[:, np.newaxis].astype(np.float32)
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.minimum(np.abs(logits), 30)))
        negative_log_likelihood = (trials * softplus - detections * logits).sum(dtype=np.float64)
        logit_gradient = trials * expit(logits) - detections
        coefficient_gradient = COEFFICIENT_PRIOR_STD * (features @ logit_gradient.ravel())
        sniffer_gradient = SNIFFER_LOGIT_PRIOR_STD * logit_gradient.sum(axis=1)
        cost = float(negative_log_likelihood + z_scores @ z_scores / 2)
        return cost, np.concatenate([coefficient_gradient, sniffer_gradient]) + z_scores

    bounds = ((COEFFICIENT_BOUNDS.T - prior_mean) / COEFFICIENT_PRIOR_STD).T.tolist()
    bounds += [[-10, 10]] * len(detections)
    result = minimize(
        compute_cost_and_gradient,
        np.zeros(len(bounds)),
        method="L-BFGS-B",
        jac=True,
        bounds=bounds,
        options={"maxfun": 80, "ftol": 1e-5},
    )
    coefficients, sniffer_logits = unpack_parameters(result.x)
    values = np.clip(coefficients, *COEFFICIENT_BOUNDS.T).round(4).tolist()
    model = DetectionModel(**dict(zip(DetectionModel.model_fields, values, strict=True)))
    return model, sniffer_logits
