"""A change of `day_start_hour` or `timezone` keeps keys and visits on the same boundaries."""

import time
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from probetrack.analytics.periods import DAY_S, HOUR_S
from probetrack.application.sites import apply_site_change
from probetrack.site.days import get_key_day_bounds
from probetrack.store.keys import ensure_day_keys
from tests.support.rooms import ROOM


def change_plan(backend, site_id, **changes):
    return apply_site_change(backend, site_id, ROOM.model_copy(update=changes), None, None)


def issue_keys(backend, site, now):
    with backend.database.begin() as connection:
        return ensure_day_keys(connection, site, now)


@pytest.mark.parametrize(
    "changes", [{"day_start_hour": 3}, {"day_start_hour": 11}, {"timezone": "Asia/Kathmandu"}]
)
def test_issued_keys_are_kept_and_every_key_is_one_day_of_visits(backend, site_id, changes):
    now, stale_site = time.time(), change_plan(backend, site_id)
    issued_keys = issue_keys(backend, stale_site, now)

    change_plan(backend, site_id, day_start_hour=20)
    plan = change_plan(backend, site_id, **changes).plan
    keys = issue_keys(backend, stale_site, now)
    keys += issue_keys(backend, stale_site, keys[-1].end)

    assert keys[: len(issued_keys)] == issued_keys
    assert all(first.end == second.start for first, second in pairwise(keys))
    for start, end, _ in keys:
        assert end - start <= DAY_S + HOUR_S  # when daylight saving time ends
        for timestamp in start, end - 1:
            assert get_key_day_bounds(timestamp, plan.day_schedule) == (start, end)
    last_end = datetime.fromtimestamp(keys[-1].end, ZoneInfo(plan.timezone))
    assert (last_end.hour, last_end.minute) == (plan.day_start_hour, 0)


def test_a_change_applies_at_once_if_no_key_was_issued(backend, site_id):
    change_plan(backend, site_id)
    site = change_plan(backend, site_id, day_start_hour=11)

    key = issue_keys(backend, site, time.time())[0]

    assert datetime.fromtimestamp(key.start, ZoneInfo(ROOM.timezone)).hour == 11
