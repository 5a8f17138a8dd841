"""The parameters of a simulation."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

# Tuesday 2 June 2026, 12:00 UTC.
DEFAULT_START = 1_780_401_600.0

# Arrival rates by local hour and from Monday to Sunday, as fractions of the peak rate.
_HOURS = (8.0, 9.0, 11.0, 13.0, 15.0, 17.0, 19.0, 20.0)
_RATE_BY_HOUR = (0.0, 0.3, 0.9, 0.75, 1.0, 0.7, 0.25, 0.0)
_RATE_BY_WEEKDAY = (0.6, 0.7, 0.75, 0.75, 0.85, 1.0, 0.95)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    people: float = 200  # the mean number inside; with `rhythm`, at the week's peak
    seed: int = 0
    building_seed: int | None = None  # seeds the layout and propagation; defaults to `seed`
    start: float = DEFAULT_START  # the venue is already in use by then
    duration_s: float = 1_800.0  # may be infinite
    rhythm: bool = False  # vary arrivals by hour and weekday; otherwise the rate is constant
    median_dwell_s: float = 1_500.0
    mean_stop_s: float = 150.0  # from leaving one exhibit or seat to leaving the next
    passers_by: float = 1.0  # per visitor
    fixtures: int | None = None  # such as printers; the default is 2 + people / 25
    phones: bool = True
    tags: float = 0.0  # the fraction of visitors who also carry a tag with a fixed address
    tag_interval_s: float = 1.0
    # The numbers of non-visitors, which `people` does not include. See `RadioKind`.
    staff: int = 0
    assets: int = 0
    equipment: int = 0
    rotators: int = 0
    shift_hours: tuple[float, float] = (9.0, 17.0)  # local, within one day; of staff and equipment
    rotator_interval_s: float = 1.0

    @property
    def non_visitor_count(self) -> int:
        return self.staff + self.assets + self.equipment + self.rotators

    def get_relative_arrival_rate(self, timestamp: float, timezone: str) -> float:
        """Return the arrival rate at `timestamp`, as a fraction of the peak rate."""
        if not self.rhythm:
            return 1.0
        local_time = datetime.fromtimestamp(timestamp, ZoneInfo(timezone))
        hourly_rate = float(
            np.interp(local_time.hour + local_time.minute / 60, _HOURS, _RATE_BY_HOUR)
        )
        return hourly_rate * _RATE_BY_WEEKDAY[local_time.weekday()]
