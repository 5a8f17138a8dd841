"""Recompute or delete a time range of a site's history."""

from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from probetrack.analytics.periods import HOUR_S, expand_to_periods
from probetrack.application.head_counts import refit_occupancy_models
from probetrack.common.errors import ConflictError, InputError
from probetrack.connections import Backend
from probetrack.store import audit, replays, runs
from probetrack.store.events import events
from probetrack.store.input_windows import (
    UNKNOWN_RUN,
    delete_inputs,
    input_windows,
    list_window_times,
    load_days,
    match_windows,
)
from probetrack.store.position_replacement import (
    STAGING_TABLE,
    create_staging_table,
    replace_positions,
)
from probetrack.store.reading_blocks import keeps_readings
from probetrack.store.recomputations import (
    AUTOMATIC,
    REPROCESS,
    Recomputation,
    request_recomputation,
)
from probetrack.store.refined import lock_refinement
from probetrack.store.rollup_replacement import replace_rollups
from probetrack.store.rollup_writes import add_burst_counts, lock_rollups
from probetrack.store.sites import StoredSite, lock_site
from probetrack.store.tokens import Token


class ReprocessingPlan(NamedTuple):
    queued_days: int
    kept_days: int  # those whose readings are not all archived
    reason: str | None  # why days are kept


def request_reprocessing(
    connection: sa.Connection, site: StoredSite, start: float, end: float
) -> ReprocessingPlan:
    """Queue the local hours that overlap [start, end), on the days that have all their readings."""
    start, end = expand_to_periods(start, end, HOUR_S, site.plan.timezone)
    times = list_window_times(connection, site.key, match_windows(input_windows.c.time, start, end))
    days = load_days(connection, site, times)
    complete_days = [day for day in days if day.is_complete]
    for day in complete_days:
        last_time = min(end, day.end)
        request = Recomputation(REPROCESS, max(start, day.start), last_time, last_time)
        request_recomputation(connection, site.key, request)
    kept_count = len(days) - len(complete_days)
    reason = describe_missing_readings(site) if kept_count else None
    return ReprocessingPlan(len(complete_days), kept_count, reason)


def describe_missing_readings(site: StoredSite) -> str:
    if keeps_readings(site.plan):
        return "some of the day's readings have expired, or were never archived"
    if site.plan.privacy.keeps_tracks:
        return "a site with a private zone keeps no readings"
    return "a count-only site keeps no readings"


def format_local_time(timestamp: float, site: StoredSite) -> str:
    local_time = datetime.fromtimestamp(timestamp, ZoneInfo(site.plan.timezone))
    return local_time.isoformat(timespec="seconds")


def delete_time_range(
    backend: Backend, site: StoredSite, admin: Token, start: float, end: float
) -> None:
    """Delete the readings, positions, events and roll-ups of [start, end), for `admin`."""
    bounds = expand_to_periods(start, end, HOUR_S, site.plan.timezone)
    first, last = (format_local_time(bound, site) for bound in bounds)
    if bounds != (start, end):
        raise InputError(
            "from and to must be whole hours of the site's time, because dwell, flows and heat are"
            f" stored by the hour; the enclosing range is {first} to {last}"
        )
    with backend.database.begin() as connection:
        active_ids = {run_id for _, run_id in runs.list_active_replays(connection, [site.key])}
        in_range = match_windows(input_windows.c.time, start, end)
        query = sa.select(input_windows.c.run).distinct().filter_by(site=site.key).where(in_range)
        run_ids = set(connection.scalars(query))
        if conflicting_ids := sorted(run_ids & active_ids):
            raise ConflictError(
                f"replay {conflicting_ids[0]} is still storing this range; wait for it or delete it"
            )
        affected_ids = [
            replay["id"]
            for replay in replays.list_replays(connection, site.key)
            if replay["id"] in run_ids or (UNKNOWN_RUN in run_ids and replay["predates_archive"])
        ]
        for replay_id in affected_ids:  # So that the file can be replayed again.
            runs.delete_run(connection, site.key, replay_id)
        lock_history(connection, site)
        clear_results(connection, site, *bounds)
        is_in_range = (events.c.time >= start) & (events.c.time < end)
        connection.execute(events.delete().filter_by(site=site.key).where(is_in_range))
        for replay in replays.list_replays(connection, site.key):
            if replay["id"] in affected_ids and replay["start"] is None:
                replays.delete_replay_row(connection, site.key, replay["id"])
        refit_occupancy_models(connection, site)
        audit.record_action(connection, site.key, admin, "delete history", f"{first}/{last}")


def lock_history(connection: sa.Connection, site: StoredSite) -> None:
    """Exclude refinement, erasures and recomputations until the transaction ends."""
    lock_refinement(connection, site.key)
    lock_site(connection, site.key)


def clear_results(connection: sa.Connection, site: StoredSite, start: int, end: int) -> None:
    """Delete the input, positions and roll-ups of whole local hours, under `lock_history`."""
    create_staging_table(connection)
    replace_positions(connection, site.key, start, end, AUTOMATIC)
    connection.exec_driver_sql(f"DROP TABLE {STAGING_TABLE}")
    remove_inputs(connection, site, start, end)
    replace_rollups(connection, site, start, end, [])


def remove_inputs(
    connection: sa.Connection, site: StoredSite, start: float, end: float, run_id: str | None = None
) -> None:
    """Delete the archived input of [start, end), and subtract it from the site's totals."""
    lock_rollups(connection, site.key)
    inside_count, outside_count = delete_inputs(connection, site.key, start, end, run_id)
    add_burst_counts(connection, site.key, -inside_count, -outside_count)
