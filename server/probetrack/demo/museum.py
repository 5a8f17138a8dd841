"""The demo's venue and crowd."""

import math
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

from probetrack.simulate.scenario import Scenario
from probetrack.simulate.venue import build_venue
from probetrack.site.plan import Site

SITE_ID = "demo"
# Phones probe too rarely to show continuous motion, so a third of the visitors carry a tag.
BASE_SCENARIO = Scenario(people=120, building_seed=6, tags=0.35, mean_stop_s=50, rhythm=True)

_PEAK_HOUR = 14.5
_TIMEZONES = (
    "Pacific/Honolulu",
    "America/Los_Angeles",
    "America/Denver",
    "America/Chicago",
    "America/New_York",
    "America/Sao_Paulo",
    "Atlantic/Azores",
    "Europe/London",
    "Europe/Paris",
    "Europe/Istanbul",
    "Asia/Dubai",
    "Asia/Karachi",
    "Asia/Bangkok",
    "Asia/Tokyo",
    "Australia/Sydney",
    "Pacific/Auckland",
)


def build_museum(now: float) -> Site:
    """Return the museum, in a city where it is now early afternoon."""

    def compute_hours_from_peak(timezone: str) -> float:
        local_time = datetime.fromtimestamp(now, ZoneInfo(timezone))
        return abs(local_time.hour + local_time.minute / 60 - _PEAK_HOUR)

    return build_venue(200, min(_TIMEZONES, key=compute_hours_from_peak))


def build_live_scenario(site: Site, demo_start_time: float, start: float) -> Scenario:
    """Return an endless scenario whose mean occupancy stays that of `demo_start_time`."""
    people = BASE_SCENARIO.people * BASE_SCENARIO.get_relative_arrival_rate(
        demo_start_time, site.timezone
    )
    return replace(
        BASE_SCENARIO,
        people=people,
        seed=int(start),
        start=start,
        duration_s=math.inf,
        rhythm=False,
    )
