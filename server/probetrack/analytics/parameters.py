"""The parameters of the occupancy model, grouped by the origin of their values."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OccupancyParameters:
    """The prior and noise model. A site's head counts fit its weights, never these values."""

    # FITTED TO REAL DATA: eleven phones (iOS 15 and 16, Android 13) on one channel, from
    # ProbingPatternsDataset. The simulator uses the same phones, so it cannot validate this value.
    scan_interval_s: float = 40.0  # the mean time between a phone's scans

    # TUNED IN SIMULATION, as a compromise between small and large venues, on other seeds than
    # those of benchmarks.analytics. It assumes one undetected person for seven scanning phones.
    people_per_phone: float = 1.15

    # SET BY HAND: all values below, unless stated. benchmarks.counts (real captures) and
    # benchmarks.analytics (simulated) measure the resulting error and interval coverage.

    # Variance per person. Differences between crowds' scan rates average out only over
    # `turnover_s`, as people arrive and leave; sampling noise averages out with uptime.
    crowd_variance: float = 0.5
    turnover_s: float = 3_600.0
    sampling_variance_s: float = 50.0
    # The relative drift in scan rate, which remains however large the crowd is.
    drift_std: float = 0.03
    # Keeps the variance positive at an estimate of zero: a person's phone may be silent.
    undetected_people: float = 1.0
    # A scan rate from less uptime than this is unknown.
    min_scan_uptime_s: float = 20.0

    # Prior standard deviations: of the scale common to all weights, and of each weight.
    scale_std: float = 0.2
    weight_stds: tuple[float, float, float] = (0.2, 0.2, 0.2)
    # Of a floor's scale relative to its site's: walls differ, and the ground floor receives
    # probes from the street.
    floor_scale_std: float = 0.06
    # The prior is a mixture of narrow, nominal and wide Gaussians. A single one would either
    # overfit a few head counts or underfit an area that really differs. These four values were
    # tuned in simulation, so that six head counts hardly change an estimate that is already right.
    mixture_probabilities: tuple[float, float, float] = (0.75, 0.05, 0.2)
    mixture_std_factors: tuple[float, float, float] = (0.1, 1.0, 2.0)
    # The wide Gaussian is repeated at scales of 2**k, with probability ~ scale_tail_ratio**abs(k).
    max_scale_exponent: int = 5
    scale_tail_ratio: float = 0.45
    # The weight, in independent head counts, of the prior noise scale.
    noise_prior_count: float = 4.0
    # The same within a component. It is larger, so that consistent counts are not fitted as noise.
    component_noise_prior_count: float = 16.0
    # The degrees of freedom of a fit: fewer than three, because the rates are correlated.
    effective_weight_count: float = 2.0
    # Robust regression: the degrees of freedom of Student's t errors, and the reweighting steps.
    error_degrees_of_freedom: float = 8.0
    iteration_count: int = 8

    # A head count needs confirmation if it is this factor outside the 90% interval. The offset is
    # added to both, so that small counts pass. A wrong number of digits is a factor of 10.
    implausible_factor: float = 2.5
    implausible_offset_people: float = 2.0


OCCUPANCY_PARAMETERS = OccupancyParameters()


@dataclass(frozen=True, kw_only=True)
class FootfallParameters:
    # SET BY HAND. The weight of earlier days in a day's mean dwell, in tracked visits. It
    # corresponds to a true mean that varies by 7% between days.
    prior_visit_count: float = 100.0

    # TUNED IN SIMULATION, on other seeds than those of benchmarks.footfall.

    # The exponent of an area's own tracked time, against that expected from its occupancy.
    own_dwell_weight: float = 0.35
    # The squared coefficient of variation of dwell.
    dwell_variance: float = 0.5
    # The relative error of a zone's visits that is caused by position errors and missed stays.
    zone_std: float = 0.13
    # The variance, per visit, of the arrivals in part of a day.
    timing_variance: float = 1.0


FOOTFALL_PARAMETERS = FootfallParameters()
