"""Likelihoods that two addresses belong to one phone, from timing, sequence numbers and RSSI."""

import math

from probetrack.common.jit import routine
from probetrack.common.records import Floats
from probetrack.track.association.parameters import LINKER

SEQUENCE_MODULUS = 4_096
DISTANCE_BIN_COUNT = len(LINKER.nonmatch_prior_counts)


@routine
def compute_survival_and_hazard(gap_s: float) -> tuple[float, float]:
    """Return the survival function S and the hazard rate -S' / S of a phone's next new address.

    S is the probability that the phone has used no new address after `gap_s`:

        S(t) = same_scan_weight * scale / (scale + t) + short_gap_weight * exp(-t / short_mean)
               + long_gap_weight * exp(-t / long_mean) + never_weight
    """
    scale_s = LINKER.same_scan_scale_s
    same_scan = LINKER.same_scan_weight * scale_s / (scale_s + gap_s)
    short_gap = LINKER.short_gap_weight * math.exp(-gap_s / LINKER.short_gap_mean_s)
    long_gap = LINKER.long_gap_weight * math.exp(-gap_s / LINKER.long_gap_mean_s)
    survival = same_scan + short_gap + long_gap + LINKER.never_weight
    density_per_s = (
        same_scan / (scale_s + gap_s)
        + short_gap / LINKER.short_gap_mean_s
        + long_gap / LINKER.long_gap_mean_s
    )
    return survival, density_per_s / survival


@routine
def is_sequence_continued(last_sequence: int, first_sequence: int) -> bool:
    """An unknown sequence number is negative, and continues nothing."""
    step = (first_sequence - last_sequence) % SEQUENCE_MODULUS
    return min(last_sequence, first_sequence) >= 0 and 0 < step <= LINKER.max_sequence_step


@routine
def get_distance_bin(distance_db: float) -> int:
    return min(int(distance_db), DISTANCE_BIN_COUNT - 1)


@routine
def compute_pattern_likelihood_ratio(
    distance_db: float, gap_s: float, nonmatch_probabilities: Floats
) -> float:
    """Return P(distance_db | one phone) / P(distance_db | two phones).

    With the decorrelation probability, which grows with `gap_s`, one phone's distance is
    distributed like that of two phones.
    """
    index = get_distance_bin(distance_db)
    if gap_s < LINKER.max_scan_duration_s:
        match_probability = LINKER.within_scan_histogram[index]
    else:
        match_probability = LINKER.across_scans_histogram[index]
    initial, final = LINKER.initial_decorrelation, LINKER.final_decorrelation
    decorrelation = final + (initial - final) * math.exp(-gap_s / LINKER.decorrelation_time_s)
    ratio: float = (
        decorrelation + (1 - decorrelation) * match_probability / nonmatch_probabilities[index]
    )
    return ratio
