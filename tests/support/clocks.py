"""Traffic that sniffers share, and clocks with known errors."""

import numpy as np

from probetrack.common.records import allocate_readings
from tests.support.rooms import START_TIME_S


def make_traffic(
    rng, *, sniffer_count=5, burst_count=400, duration_s=1_800, device_count=None, has_sequence=True
):
    """Return bursts of three frames in time order. Each sniffer receives 70% of the frames.

    Every burst has a new device, unless `device_count` is given.
    """
    readings = allocate_readings(burst_count * 3 * sniffer_count)
    burst, frame, sniffer = np.unravel_index(range(len(readings)), (burst_count, 3, sniffer_count))
    start_times = START_TIME_S + rng.uniform(0, duration_s, burst_count)
    readings["time"] = start_times[burst] + 0.02 * frame + rng.uniform(0, 0.004, len(readings))
    readings["device"] = 1 + rng.permutation(burst_count)[burst] % (device_count or burst_count)
    readings["sniffer"], readings["rssi"] = sniffer, rng.integers(-80, -40, len(readings))
    if has_sequence:
        readings["sequence"] = rng.integers(0, 4_090, burst_count)[burst] + frame
    readings = readings[rng.random(len(readings)) < 0.7]
    return readings[np.argsort(readings["time"])]


def skew_clocks(readings, offsets_s, drifts_ppm=0):
    """Return a copy in which each sniffer's clock has an offset at the first time, and a drift."""
    skewed, sniffers, times = readings.copy(), readings["sniffer"], readings["time"]
    drifts = np.broadcast_to(drifts_ppm, len(offsets_s))[sniffers] * 1e-6
    skewed["time"] += np.asarray(offsets_s)[sniffers] + drifts * (times - times.min())
    return skewed
