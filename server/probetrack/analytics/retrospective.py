"""Estimators that use later readings as well as earlier ones, which a recording makes possible."""

import numpy as np

from probetrack.analytics.periods import WINDOW_S, floor_to_window
from probetrack.common.records import POSITION, Floats, Ints, PositionArray

# An idle phone may be silent for over ten minutes. Chosen from 5, 10, 20 and 30 minutes on the
# captures of benchmarks.counts.
MAX_SILENCE_S = 1_200.0
_SMOOTHING_RADIUS_S = 1_800
# The standard deviation of the square root of a Poisson count, whatever its mean.
_POISSON_ROOT_STD = 0.5


class PresenceInterpolator:
    """Counts a device as present between two of its bursts that are within MAX_SILENCE_S."""

    def __init__(self) -> None:
        self._latest_positions = np.zeros(0, POSITION)  # one for each device that may return

    def interpolate_presence(self, positions: PositionArray) -> tuple[Ints, Floats]:
        """Return window starts, which may repeat, and the seconds of presence to add to each."""
        rows = np.concatenate([self._latest_positions, positions], dtype=POSITION)
        rows = rows[np.lexsort((rows["time"], rows["device"]))]
        times, has_next = rows["time"], np.zeros(len(rows), np.bool_)
        has_next[:-1] = (np.diff(rows["device"]) == 0) & (np.diff(times) <= MAX_SILENCE_S)
        # The extra window allows for bursts that close slightly out of time order.
        may_return = times >= times.max(initial=-np.inf) - MAX_SILENCE_S - WINDOW_S
        self._latest_positions = rows[~has_next & may_return]
        starts, ends = times[has_next, None], np.roll(times, -1)[has_next, None]
        windows = floor_to_window(starts) + np.arange(0, int(MAX_SILENCE_S) + WINDOW_S, WINDOW_S)
        seconds = np.minimum(ends, windows + WINDOW_S) - np.maximum(starts, windows)
        return windows[seconds > 0], seconds[seconds > 0]


def smooth_presence_rates(windows: Ints, presence_rates: Floats, people: Floats) -> Floats:
    """Return `presence_rates` (W, 3), averaged over nearby `windows` (W,) with similar `people`.

    This bilateral filter reduces sampling noise, and keeps the step when a group arrives or leaves.
    """
    radius = _SMOOTHING_RADIUS_S // WINDOW_S
    offsets = np.arange(-radius, radius + 1)
    neighbour_windows = windows[:, None] + offsets * WINDOW_S
    neighbours = np.searchsorted(windows, neighbour_windows).clip(max=len(windows) - 1)
    roots = np.sqrt(people + 1)
    similarities = np.exp(-(((roots[neighbours] - roots[:, None]) / _POISSON_ROOT_STD) ** 2) / 2)
    weights = similarities * (radius + 1 - np.abs(offsets))
    weights *= windows[neighbours] == neighbour_windows
    weights /= weights.sum(axis=1, keepdims=True)
    smoothed_rates: Floats = np.vecmat(weights, presence_rates[neighbours])
    return smoothed_rates
