"""A site's opening hours as ranges of Unix time."""

from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

from probetrack.analytics.periods import TimeRange, intersect_ranges
from probetrack.site.opening_hours import WEEKDAYS, parse_time_range
from probetrack.site.plan import Site


def list_open_ranges(site: Site, start: int, end: int) -> list[TimeRange]:
    """Return the sorted, disjoint ranges within [start, end) in which `site` is open."""
    if site.opening_hours is None:
        return [(start, end)]
    zone = ZoneInfo(site.timezone)
    first_date, last_date = (datetime.fromtimestamp(t, zone).date() for t in (start, end))
    ranges = []
    # The previous day's ranges may run past midnight.
    for day_offset in range(-1, (last_date - first_date).days + 1):
        midnight = datetime.combine(first_date + timedelta(day_offset), time(), zone)
        for text in site.opening_hours.get(WEEKDAYS[midnight.weekday()], []):
            # Arithmetic on an aware datetime is in local time, so it follows clock changes.
            opening, closing = (int((midnight + t).timestamp()) for t in parse_time_range(text))
            ranges.append((opening, closing))
    merged: list[TimeRange] = []
    for opening, closing in sorted(ranges):
        if merged and opening <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], closing)
        else:
            merged.append((opening, closing))
    return intersect_ranges(merged, [(start, end)])
