"""Dwell times as logarithmic histograms, which are additive and identify no single visit."""

import numpy as np
import polars as pl

from probetrack.common.records import Floats, Ints

BINS_PER_OCTAVE = 4
# 17 octaves cover 1 s to 36 hours.
DWELL_BIN_COUNT = 17 * BINS_PER_OCTAVE
PERCENTILES = {"p10_s": 0.1, "p25_s": 0.25, "median_s": 0.5, "p75_s": 0.75, "p90_s": 0.9}
# Dwell and flows from fewer visits are withheld.
MIN_VISIT_COUNT = 20


def compute_dwell_bins(dwell_s: Floats) -> Ints:
    octaves = np.log2(np.maximum(dwell_s, 1))
    return (octaves * BINS_PER_OCTAVE).astype(np.int64).clip(0, DWELL_BIN_COUNT - 1)


def compute_bin_start_s(bins: Floats | Ints) -> Floats:
    return np.exp2(bins / BINS_PER_OCTAVE)


def compute_percentiles(histograms: Floats) -> dict[str, Floats]:
    """Return PERCENTILES of `histograms` (areas, DWELL_BIN_COUNT), with NaN for an empty row.

    Each is interpolated within its bin, linearly in log time.
    """
    cumulative, rows = histograms.cumsum(axis=1), np.arange(len(histograms))
    percentiles_s = {}
    for name, fraction in PERCENTILES.items():
        rank = fraction * cumulative[:, -1]
        bins = (cumulative >= rank[:, None]).argmax(axis=1)
        bin_counts = np.where(rank > 0, histograms[rows, bins], np.nan)
        fractional_bins = bins + 1 - (cumulative[rows, bins] - rank) / bin_counts
        percentiles_s[name] = compute_bin_start_s(fractional_bins)
    return percentiles_s


def build_octave_histogram(histogram: Floats) -> pl.DataFrame:
    """Return one bin per octave, from the first non-empty bin to the last."""
    visits = histogram.reshape(-1, BINS_PER_OCTAVE).sum(axis=1).astype(np.int64)
    first, last = np.flatnonzero(visits)[[0, -1]]
    octaves = np.arange(first, last + 1)
    return pl.DataFrame(
        {"from_s": 2**octaves, "to_s": 2 ** (octaves + 1), "visits": visits[octaves]}
    )
