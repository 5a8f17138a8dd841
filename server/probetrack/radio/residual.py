"""The Gaussian-process kernel of the path-loss residual (Gudmundson's shadowing model)."""

import numpy as np
from scipy.spatial.distance import cdist

from probetrack.common.records import Floats
from probetrack.radio.building import Points
from probetrack.radio.model import Noise


def compute_correlation(first: Points, second: Points, length_m: float) -> Floats:
    """Return exp(-distance / length_m) between N `first` and M `second` points, (N, M)."""
    distance_m = cdist(first.xy_m, second.xy_m).astype(np.float32)
    # The cap keeps products of small correlations from becoming denormal numbers, which are slow.
    scaled_distance = np.minimum(distance_m / np.float32(length_m), 15)
    correlation: Floats = np.exp(-scaled_distance)
    return correlation


def compute_covariance_db2(correlation: Floats, scan_counts: Floats, noise: Noise) -> Floats:
    """Return the covariance of one sniffer's mean RSSI at P reference points, (P, P).

    K = shadow_db^2 * correlation + diag(fading_db^2 + scan_db^2 / scan_counts).
    """
    nugget_db2 = noise.fading_db**2 + noise.scan_db**2 / scan_counts
    covariance: Floats = noise.shadow_db**2 * correlation + np.diag(nugget_db2)
    return covariance
