"""The parameters of the default tracker, grouped by the data that determined them."""

from typing import NamedTuple


class TrackerParameters(NamedTuple):
    """Parameters of the IMM-UKF tracker. docs/figures.md describes the recordings named here.

    The accuracy figures come from the same recordings, so they are not held out from these values.
    """

    # ---- Fitted to the office and mall recordings, for 90% coverage of the accuracy radius ----

    # radius^2 = (posterior_radius_scale * posterior radius)^2 + weight * ln(10) * bias variance,
    # where weight = bias_weight_base + bias_weight_stationary * P(stationary).
    posterior_radius_scale: float = 0.75
    bias_weight_base: float = 0.62
    bias_weight_stationary: float = 1.3

    # ---- Tuned on the office recording, with six of its 12 sniffers ----

    # A detailed radio map has local optima that can trap a UKF. Two tests detect this from the
    # log-likelihood ratio (LLR) of a burst: the whole site against the predicted position.
    # 1. A CUSUM of LLR - drift. With few sniffers a wrong position gives only a small LLR, so the
    #    drift grows with each measurement beyond `min_measurement_count`.
    cusum_drift_per_sniffer: float = 0.11
    cusum_threshold: float = 5.0
    # 2. A threshold on one burst's LLR. A UKF update can only shrink the covariance; the grid
    #    update can also widen it. With few sniffers more positions have similar RSSI, so the
    #    threshold is llr_threshold_per_sniffer * (measurements - llr_zero_threshold_count).
    llr_threshold_per_sniffer: float = 1.0
    llr_zero_threshold_count: int = 7
    min_llr_threshold: float = -0.2

    # ---- Set by hand, and tested only in simulation: no recording has walls or passers-by ----

    # The log-odds penalty for a step through a wall, and the time needed to walk around one.
    wall_penalty: float = 12.0
    wall_detour_s: float = 5.0
    # The rate at which a moving device near the outline crosses it.
    outline_crossings_per_s: float = 0.01
    # The limit, for one step, on the probability of crossing the outline or changing floor.
    max_layer_transition_probability: float = 0.2
    # Added to the reinitialization probability while the track is outside.
    outside_reinitialization_probability: float = 3e-3

    # ---- Set by hand on the office and mall recordings; no fit of these is on record ----

    # For each mode (stationary, strolling, walking): the prior probability, and the standard
    # deviation and correlation time of the velocity along one axis.
    mode_priors: tuple[float, float, float] = (0.3, 0.35, 0.35)
    velocity_stds_m_s: tuple[float, float, float] = (0.02, 0.3, 1.0)
    velocity_correlation_times_s: tuple[float, float, float] = (0.5, 20.0, 8.0)
    mode_switches_per_s: float = 0.02
    gain_drift_db2_per_s: float = 0.005
    # Scans of a stationary device at this interval have half weight: their errors are correlated.
    scan_half_weight_interval_s: float = 0.15

    # The UKF needs a narrow prior, and enough measurements to observe x, y and the gain.
    max_ukf_gap_s: float = 3.0
    max_ukf_variance_fraction: float = 0.5  # var_x + var_y, over the floor area per sniffer
    max_ukf_alternate_probability: float = 0.1
    min_measurement_count: int = 3

    max_cusum_drift: float = 0.8
    # The position variance that a CUSUM alarm adds, as a fraction of the floor area per sniffer.
    divergence_variance_fraction: float = 0.03
    # A track at a wrong position estimates a gain that fits it, so the likelihood of other
    # positions is evaluated with this much more gain variance.
    gain_mismatch_variance_db2: float = 18.0

    # After more consecutive weak bursts than this, the gain has changed: they are not outliers.
    max_weak_burst_count: int = 2
    # A gain estimate with a larger variance may have come from a weak burst.
    converged_gain_variance_db2: float = 4.0

    # The probability that the device is anywhere on the site, independently of its track, is
    # base + P(moving) * (elapsed_s / reinitialization_time_s)^2.
    base_reinitialization_probability: float = 1e-4
    reinitialization_time_s: float = 200.0
    max_reinitialization_probability: float = 0.5
    # The probability after a CUSUM alarm, and its minimum after an unexpected change of gain.
    divergence_reinitialization_probability: float = 0.05

    # An alternate hypothesis is dropped below this probability. Its variance grows at this rate.
    min_alternate_probability: float = 1e-4
    alternate_diffusion_m2_per_s: float = 2.0


# numba compiles a global tuple's fields to constants, so reading them costs nothing at run time.
PARAMETERS = TrackerParameters()
