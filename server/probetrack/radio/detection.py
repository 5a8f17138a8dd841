"""The probability that an online sniffer detects a scan: a logistic model, corrected locally."""

import numpy as np
from scipy.special import expit

from probetrack.common.records import Floats
from probetrack.radio.model import DetectionModel, RadioModel
from probetrack.radio.path_loss import DEFAULT_EXPONENT

REFERENCE_DBM = -80.0
# Because of collisions and multipath, neither a detection nor a miss can exclude a position.
MIN_DETECTION_PROBABILITY, MAX_DETECTION_PROBABILITY = 0.002, 0.95
# Scans at one reference point share its fading, so their effective count saturates at this value.
MAX_EFFECTIVE_SCANS = 8.0
# The weight of the site-wide model in scans, if shadowing has a standard deviation of one logit.
PRIOR_SCAN_COUNT, PRIOR_SCAN_COUNT_RANGE = 0.08, (0.1, 50.0)
# Detection counts are pooled over this fraction of the shadowing's correlation length.
POOLING_LENGTH_FRACTION = 0.3


def compute_detection_logits(
    detection: DetectionModel, dbm: Floats, ranges_db: Floats, floor_crossings: Floats
) -> Floats:
    """Return the site-wide log-odds of detection. The arrays and the result have one shape."""
    logits: Floats = (
        detection.logit
        + detection.per_db * (dbm - REFERENCE_DBM)
        + detection.per_range_db * ranges_db
        + detection.per_floor * floor_crossings
    )
    return logits


def logits_to_probability(logits: Floats) -> Floats:
    probability: Floats = np.clip(
        expit(logits), MIN_DETECTION_PROBABILITY, MAX_DETECTION_PROBABILITY
    )
    return probability


def compute_scan_weights(scan_counts: Floats) -> Floats:
    """Return effective sample size / scan count, for reference points with `scan_counts` scans."""
    return 1 / (1 + scan_counts / MAX_EFFECTIVE_SCANS)


def compute_local_logits(
    model: RadioModel, detections: Floats, expected_detections: Floats, scan_counts: Floats
) -> Floats:
    """Return the log odds ratio of observed to expected detections nearby, additively smoothed.

    With pseudocount k, it is

        log((detections + k) / (expected detections + k) * (expected misses + k) / (misses + k)).

    k is larger where detection depends less on RSSI, because misses are then collisions, which
    carry no information about position.
    """
    logit_per_db = model.hearing.per_db - model.hearing.per_range_db / DEFAULT_EXPONENT
    logit_std = max(logit_per_db * model.noise.shadow_db, 1e-3)
    pseudocount = float(np.clip(PRIOR_SCAN_COUNT / logit_std**2, *PRIOR_SCAN_COUNT_RANGE))
    misses = np.maximum(scan_counts - detections, 0)
    expected_misses = np.maximum(scan_counts - expected_detections, 0)
    detection_ratio = (detections + pseudocount) / (expected_detections + pseudocount)
    log_odds_ratio: Floats = np.log(
        detection_ratio * (expected_misses + pseudocount) / (misses + pseudocount)
    )
    return log_odds_ratio
