"""A burst's RSSI pattern, its strongest sniffers in descending order, and pattern distances."""

import numpy as np

from probetrack.common.jit import routine
from probetrack.common.records import Floats, Ints, MeasurementArray

PATTERN_SNIFFERS = 10
# A pattern is an array (2, PATTERN_SNIFFERS) of these two rows.
SNIFFER, RSSI = 0, 1
# The cap on each sniffer's term, so that one lost frame or deep fade cannot dominate.
MAX_DIFFERENCE_DB = 10.0
_UNMATCHED_SNIFFER_DB = 5
_CENTROID_SNIFFERS = 4
_LOG_AMPLITUDE_PER_DB = 0.115  # ln(10) / 20


@routine
def fill_pattern(pattern: Ints, measurements: MeasurementArray) -> int:
    """Insertion-sort a burst's measurements into `pattern`, and return its number of sniffers."""
    size = 0
    for measurement in measurements:
        rssi = min(round(measurement["rssi"]), -1)
        index = size
        while index > 0 and pattern[RSSI, index - 1] < rssi:
            if index < PATTERN_SNIFFERS:
                pattern[SNIFFER, index] = pattern[SNIFFER, index - 1]
                pattern[RSSI, index] = pattern[RSSI, index - 1]
            index -= 1
        if index < PATTERN_SNIFFERS:
            pattern[SNIFFER, index], pattern[RSSI, index] = measurement["sniffer"], rssi
        size = min(size + 1, PATTERN_SNIFFERS)
    return size


@routine
def compute_centroid_m(pattern: Ints, size: int, sniffer_m: Floats) -> tuple[float, float]:
    """Return a rough position: the amplitude-weighted centroid of the strongest sniffers."""
    x_m = y_m = total_weight = 0.0
    for i in range(min(size, _CENTROID_SNIFFERS)):
        weight = np.exp(_LOG_AMPLITUDE_PER_DB * pattern[RSSI, i])
        x_m += weight * sniffer_m[pattern[SNIFFER, i], 0]
        y_m += weight * sniffer_m[pattern[SNIFFER, i], 1]
        total_weight += weight
    return x_m / total_weight, y_m / total_weight


@routine
def compute_pattern_distance_db(
    first: Ints, first_size: int, second: Ints, second_size: int
) -> float:
    """Return the mean absolute RSSI difference over the sniffers of either pattern.

    A sniffer that only one pattern has contributes _UNMATCHED_SNIFFER_DB plus half of its RSSI
    above that pattern's weakest. Patterns with no common sniffer have the maximum distance.
    """
    total_db, union_size, matched_bits = 0.0, first_size, 0
    for i in range(first_size):
        term_db = _UNMATCHED_SNIFFER_DB + (first[RSSI, i] - first[RSSI, first_size - 1]) / 2
        for j in range(second_size):
            if second[SNIFFER, j] == first[SNIFFER, i]:
                term_db = abs(first[RSSI, i] - second[RSSI, j])
                matched_bits |= 1 << j
                break
        total_db += min(term_db, MAX_DIFFERENCE_DB)
    for j in range(second_size):
        if not (matched_bits >> j) & 1:
            term_db = _UNMATCHED_SNIFFER_DB + (second[RSSI, j] - second[RSSI, second_size - 1]) / 2
            total_db += min(term_db, MAX_DIFFERENCE_DB)
            union_size += 1
    return total_db / union_size if matched_bits else MAX_DIFFERENCE_DB
