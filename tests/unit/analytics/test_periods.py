from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probetrack.analytics.periods import (
    DAY_S,
    HOUR_S,
    WEEK_S,
    WINDOW_S,
    compute_bin_edges,
    get_period_bounds,
    split_into_periods,
)

# Daylight saving at 02:00, at midnight and of half an hour; offsets of 30 and 45 minutes.
TIMEZONES = [
    "Europe/Paris",
    "America/Santiago",
    "Australia/Lord_Howe",
    "Asia/Kolkata",
    "Asia/Kathmandu",
]
CLOCK_CHANGE_DATES = ["2026-03-29", "2026-04-05", "2026-09-06", "2026-10-04", "2026-10-25"]


def parse_local_time(text, zone):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp()


@pytest.mark.parametrize(
    ("zone", "date", "hours"),
    [
        ("Europe/Paris", "2026-03-29", 23),
        ("Europe/Paris", "2026-10-25", 25),
        ("America/Santiago", "2026-09-06", 23),
        ("Australia/Lord_Howe", "2026-04-05", 24.5),
        ("Asia/Kathmandu", "2026-04-05", 24),
    ],
)
def test_a_local_day_has_its_true_length(zone, date, hours):
    start, end = get_period_bounds(parse_local_time(f"{date}T12:00", zone), DAY_S, zone)
    assert (start, end - start) == (parse_local_time(date, zone), hours * HOUR_S)
    assert compute_bin_edges(start, end, HOUR_S, zone)[[0, -1]].tolist() == [start, end]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.sampled_from(TIMEZONES),
    st.sampled_from(CLOCK_CHANGE_DATES),
    st.integers(-4_000, 600),
    st.integers(0, 6_000),
)
def test_period_ranges_cover_each_window_exactly_once(zone, date, first, count):
    start = int(parse_local_time(date, zone)) + first * WINDOW_S
    covered_windows = []
    for period_range in split_into_periods(
        start, start + count * WINDOW_S, [WEEK_S, DAY_S, HOUR_S, WINDOW_S], zone
    ):
        # A range covers a window if the stored period that contains the window starts in the range.
        covered_windows += [
            window
            for window in range(
                period_range.start - 2 * HOUR_S, period_range.end + 2 * HOUR_S, WINDOW_S
            )
            if period_range.start
            <= get_period_bounds(window, period_range.period, zone)[0]
            < period_range.end
        ]
    np.testing.assert_array_equal(covered_windows, start + WINDOW_S * np.arange(count))
