from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from probetrack.analytics.open_time import list_open_ranges
from probetrack.common.errors import InputError
from probetrack.site.plan import parse_site
from tests.support.rooms import ROOM


def parse_plan(opening_hours):
    return parse_site(ROOM.model_dump() | {"opening_hours": opening_hours}, "site.toml")


def to_timestamp(day, hour, minute=0):
    """In March 2026, when the clocks in Paris go forward on Sunday the 29th."""
    return int(datetime(2026, 3, day, hour, minute, tzinfo=ZoneInfo(ROOM.timezone)).timestamp())


def test_ranges_pass_midnight_follow_clock_changes_and_are_merged():
    plan = parse_plan(
        {"saturday": ["22:00-05:00"], "sunday": ["04:00-06:30", "20:00-24:00"], "monday": []}
    )

    assert list_open_ranges(plan, to_timestamp(29, 0), to_timestamp(31, 0)) == [
        (to_timestamp(29, 0), to_timestamp(29, 6, 30)),
        (to_timestamp(29, 20), to_timestamp(30, 0)),
    ]


@pytest.mark.parametrize(
    "opening_hours",
    [
        {},
        {"mon": ["09:00-17:00"]},
        *({"monday": [t]} for t in ("9-5", "09:01-17:00", "24:00-02:00")),
    ],
)
def test_invalid_opening_hours_are_rejected(opening_hours):
    with pytest.raises(InputError, match=r"site\.toml: opening_hours"):
        parse_plan(opening_hours)
