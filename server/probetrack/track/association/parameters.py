"""The address linker's model parameters, and where their values come from.

docs/linking.md describes the model, and `python -m benchmarks.linking` scores it.
"""

from typing import NamedTuple


class LinkerParameters(NamedTuple):
    """A NamedTuple, so that numba compiles a global instance as constants.

    Only the timing group is fitted to real data. The model as a whole was tuned on simulated
    venues with seed 1, which the benchmark therefore does not score.
    """

    # FITTED to the eleven real phones of the ProbingPatternsDataset (2023, one sniffer).
    # The gap until a phone's next address is a mixture of: within the same scan (Lomax), a short
    # gap and a long gap (both exponential), and never. The four weights sum to 1.
    same_scan_weight: float = 0.42
    short_gap_weight: float = 0.13
    long_gap_weight: float = 0.39
    never_weight: float = 0.06
    same_scan_scale_s: float = 0.13
    short_gap_mean_s: float = 5.0
    long_gap_mean_s: float = 70.0

    # NOT FITTED to real data: patterns over many sniffers have been tested only in simulation.
    # The distribution of the pattern distance, in bins of 1 dB, for one stationary phone: within a
    # scan, and between scans, where the fading differs.
    within_scan_histogram: tuple[float, ...] = (
        0.15, 0.25, 0.30, 0.17, 0.08, 0.03, 0.01, 0.005, 0.003, 0.002,
    )  # fmt: skip
    across_scans_histogram: tuple[float, ...] = (
        0.07, 0.08, 0.15, 0.22, 0.25, 0.16, 0.05, 0.015, 0.003, 0.002,
    )  # fmt: skip
    # The probability that the pattern is uninformative, for example because the phone has moved:
    # at a gap of zero, at a long gap, and the time constant between the two.
    initial_decorrelation: float = 0.15
    final_decorrelation: float = 0.6
    decorrelation_time_s: float = 50.0
    # The posterior probability that a link needs. The model underestimates links within a scan.
    within_scan_threshold: float = 0.75
    across_scans_threshold: float = 0.85
    # The prior probability that an address which has outlasted a scan is replaced.
    stable_address_change_probability: float = 0.05

    # PRIORS of quantities that each site learns online.
    # Pseudo-counts of the pattern distance between two different phones, in bins of 1 dB.
    nonmatch_prior_counts: tuple[float, ...] = (2.0, 2.0, 2.0, 3.0, 4.0, 5.0, 5.0, 5.0, 5.0, 7.0)
    # Above this total, the learned counts are averaged with the prior, so that old data decays.
    max_nonmatch_count: float = 8_000.0
    # The fraction of a signature's address changes that continue the sequence number, and the
    # weight of that prior in address changes.
    sequence_continuation_prior: float = 0.1
    sequence_continuation_prior_weight: float = 2.0

    # ASSUMED bounds.
    max_scan_duration_s: float = 2.0
    # A continued sequence number has advanced by the probes sent on other channels.
    max_sequence_step: int = 48
    # The distance gate between two bursts' centroids is
    # gate_margin_m + gate_margin_spacings * sniffer spacing + max_speed_m_s * gap.
    max_speed_m_s: float = 2.0
    gate_margin_m: float = 3.0
    gate_margin_spacings: float = 1.5
    # Above this many bursts per second in one chain no link could reach its threshold.
    max_chain_rate_per_s: float = 80.0


LINKER = LinkerParameters()
