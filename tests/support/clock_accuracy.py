"""The tracking error on a public recording whose clocks are given random errors."""

import numpy as np

from probetrack.evaluate.trials import run_trial
from probetrack.files.clock_alignment import ClockAlignment
from probetrack.files.recordings import read_recording
from probetrack.files.truth_file import read_truth
from tests.support.clocks import skew_clocks
from tests.support.shared_data import SHARED_DIRECTORY

MAX_OFFSET_S, MAX_DRIFT_PPM = 30.0, 50.0
# The scorer ignores a position that is later than a truth row, even by the estimate's error.
TRUTH_DELAY_S = 0.05


def measure_errors_m(context, case, seed_count):
    """Return the mean error with the recorded clocks, and by seed unaligned and aligned."""
    site = context.site
    readings = read_recording([SHARED_DIRECTORY / "recordings" / f"{case}.csv"], site).readings
    truth = read_truth(SHARED_DIRECTORY / "recordings" / f"{case}.truth.csv", site, {})

    def measure_error_m(input_readings, offset_s, drift_ppm):
        """Score against the truth as timed by a clock with this error."""
        moved_truth = truth.copy()
        elapsed_s = truth["time"] - readings["time"].min()
        moved_truth["time"] += offset_s + drift_ppm * 1e-6 * elapsed_s + TRUTH_DELAY_S
        return run_trial(context, "ukf", input_readings, moved_truth).score.mean_m

    unaligned_m, aligned_m = [], []
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        offsets_s = rng.uniform(-MAX_OFFSET_S, MAX_OFFSET_S, len(site.sniffers))
        drifts_ppm = rng.uniform(-MAX_DRIFT_PPM, MAX_DRIFT_PPM, len(site.sniffers))
        skewed = skew_clocks(readings, offsets_s, drifts_ppm)
        clocks = ClockAlignment()
        aligned = clocks.align_readings(skewed.copy(), site.sniffer_ids)
        reference_id = clocks.reports[site.sniffer_ids[0]].reference
        reference = site.sniffer_ids.index(reference_id or site.sniffer_ids[0])
        unaligned_m.append(measure_error_m(skewed, offsets_s[reference], drifts_ppm[reference]))
        aligned_m.append(measure_error_m(aligned, offsets_s[reference], drifts_ppm[reference]))
    return measure_error_m(readings, 0, 0), unaligned_m, aligned_m
