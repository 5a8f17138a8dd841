"""Make the times of a sniffer continuous where its timer wrapped or it rebooted."""

import math
from dataclasses import dataclass

import numpy as np

from probetrack.common.records import Floats, Ints

TIMER_PERIOD_S = 2**32 / 1e6
# A time before this, in 1973, is counted from boot.
MAX_BOOT_TIME = 1e8
# A step back is a wrap if it implies at most this long between the two readings.
MAX_WRAP_GAP_S = 600.0
# A smaller step back is reordering.
_MIN_RESTART_STEP_S = 10.0
# A table's rows count as chronological after this many readings or changes of device in order.
_MIN_ORDERED_COUNT = 20


@dataclass
class TimerUnwrapper:
    """Unwraps one sniffer's times, which it must receive in the order of their file.

    A timer restarted where the time steps back to a time from boot. A wrap adds TIMER_PERIOD_S to
    later times. A reboot adds the previous time, since the downtime is unknown; other sniffers'
    shared frames can measure it afterwards.

    A table can be in any order, such as by device. So unless `is_chronological`, a step back is a
    restart only after a long ordered run, and the first one that is not ends the unwrapping.
    """

    is_chronological: bool
    wrap_count: int = 0
    reboot_count: int = 0
    _shift_s: float = 0.0
    _last_time: float = -math.inf
    _last_device: int = 0
    _run_reading_count: int = 0
    _run_change_count: int = 0
    _is_unordered: bool = False

    def unwrap_times(self, times: Floats, devices: Ints) -> Floats:
        """Return the continuous times. `times` (N,) are finite and not negative, and N > 0."""
        previous_times = np.concatenate([[self._last_time], times[:-1]])
        is_new_device = devices != np.concatenate([[self._last_device], devices[:-1]])
        is_from_boot = times < MAX_BOOT_TIME
        step_indexes = np.flatnonzero(is_from_boot & (times < previous_times - _MIN_RESTART_STEP_S))
        result, start = times.copy(), 0
        for end in [*step_indexes.tolist(), len(times)]:
            if self._is_unordered:
                end = len(times)
            result[start:end] += self._shift_s * is_from_boot[start:end]
            self._run_reading_count += end - start
            self._run_change_count += int(is_new_device[start:end].sum())
            if end == len(times):
                break
            self._restart_timer(previous_times[end], times[end], is_new_device[end])
            start = end
        self._last_time, self._last_device = float(times[-1]), int(devices[-1])
        return result

    def _restart_timer(self, previous_time: float, time: float, is_new_device: bool) -> None:
        ordered_count = self._run_change_count if is_new_device else self._run_reading_count
        self._run_reading_count = self._run_change_count = 0
        if not self.is_chronological and ordered_count < _MIN_ORDERED_COUNT:
            self._is_unordered = True
        elif time <= TIMER_PERIOD_S - previous_time + time <= MAX_WRAP_GAP_S:
            self._shift_s += TIMER_PERIOD_S
            self.wrap_count += 1
        else:
            self._shift_s = previous_time + self._shift_s * (previous_time < MAX_BOOT_TIME)
            self.reboot_count += 1
