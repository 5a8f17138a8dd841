"""Admit and delete replays, so that no reading is counted twice."""

from collections.abc import Sequence

import sqlalchemy as sa

from probetrack.analytics.periods import HOUR_S, get_period_bounds
from probetrack.application.head_counts import refit_occupancy_models
from probetrack.application.history import (
    clear_results,
    describe_missing_readings,
    format_local_time,
    lock_history,
    remove_inputs,
)
from probetrack.common.errors import ConflictError, NotFoundError
from probetrack.connections import Backend
from probetrack.store import audit, replays, runs
from probetrack.store.input_windows import (
    InputDay,
    InputWindow,
    input_windows,
    list_window_times,
    load_days,
    match_windows,
)
from probetrack.store.reading_blocks import keeps_readings
from probetrack.store.recomputations import REPROCESS, request_days
from probetrack.store.rollup_queries import load_rollup_progress
from probetrack.store.rollup_replacement import save_replayed_time
from probetrack.store.sites import StoredSite
from probetrack.store.tokens import Token
from probetrack.stream.keys import get_replay_key

type Span = tuple[float, float]  # the times of a first and a last reading


def admit_replay(
    connection: sa.Connection,
    site: StoredSite,
    replay_id: str,
    spans: Sequence[Span],
    name: str | None = None,
) -> None:
    """Record the replay, or raise ConflictError if `spans` overlap figures that cannot be replaced.

    A replay that shares a day with other input is deferred: its run only archives the readings.
    """
    is_started = runs.load_run_state(connection, site.key, replay_id) is not None
    days = _load_span_days(connection, site, spans)
    # With no run, rows of this id are from before a restore or a deletion, and are other input.
    ignored_id = replay_id if is_started else None
    days = [d._replace(windows=[w for w in d.windows if w.run_id != ignored_id]) for d in days]
    for window in (window for day in days if not day.is_complete for window in day.windows):
        if any(_is_overlapping(window, span) for span in spans):
            raise ConflictError(
                f"the recording overlaps stored figures at {format_local_time(window.first, site)},"
                f" which cannot be recomputed, because {describe_missing_readings(site)}; delete"
                " the earlier replay (`probetrack replays delete`) or that time range"
                " (`probetrack history delete`) first"
            )
    if not is_started:
        # The live run's newest input is not yet in `input_windows`.
        live_until = load_rollup_progress(connection, site.key).live_until or -1
        is_shared = any(day.windows or day.start <= live_until < day.end for day in days)
        is_replaceable = keeps_readings(site.plan) and all(day.is_complete for day in days)
        replays.save_replay(
            connection, site.key, replay_id, name, deferred=is_shared and is_replaceable
        )
    runs.request_run(connection, site.key, replay_id)


def _load_span_days(
    connection: sa.Connection, site: StoredSite, spans: Sequence[Span]
) -> list[InputDay]:
    """Return the days in which a span starts or ends, and those between that have input."""
    if not spans:
        return []
    times = [time for span in spans for time in span]
    in_range = match_windows(input_windows.c.time, min(times), max(times))
    times += [
        time
        for time in list_window_times(connection, site.key, in_range)
        if any(first <= time <= last for first, last in spans)
    ]
    return load_days(connection, site, times)


def _is_overlapping(window: InputWindow, span: Span) -> bool:
    """Consecutive files may share the time at which one ends and the next starts."""
    first, last = span
    if first == last:
        return window.first <= first <= window.last
    return first < window.last and window.first < last


def request_replay_recomputation(
    connection: sa.Connection, site: StoredSite, replay_id: str
) -> None:
    """Queue each day of a replay that has ended, unless its run stored the final results."""
    if runs.load_run_state(connection, site.key, replay_id) is None:
        return  # The demo's history runs the stages directly, and overlaps nothing.
    is_deferred = replays.is_replay_deferred(connection, site.key, replay_id)
    days = [
        day
        for day in _load_replay_days(connection, site, replay_id)
        if is_deferred or any(window.run_id != replay_id for window in day.windows)
    ]
    request_days(connection, site.key, replay_id, (day for day in days if day.is_complete))


def delete_replay(backend: Backend, site: StoredSite, admin: Token, replay_id: str) -> None:
    """Delete a replay's input and results, and queue the days that it shares with other input."""
    with backend.database.begin() as connection:
        # This waits for a commit of its run that is in progress, and makes later ones fail.
        runs.delete_run(connection, site.key, replay_id)
        lock_history(connection, site)
        replay = next(
            (row for row in replays.list_replays(connection, site.key) if row["id"] == replay_id),
            None,
        )
        if replay is None:
            raise NotFoundError(f"site {site.id!r} has no replay {replay_id}")
        if replay["predates_archive"]:
            raise ConflictError(
                f"replay {replay_id} was stored by an earlier release, which did not record its"
                " time range; delete that range with `probetrack history delete`"
            )
        for day in _load_replay_days(connection, site, replay_id):
            _delete_replay_day(connection, site, replay_id, day)
        replays.delete_replay_row(connection, site.key, replay_id)
        save_replayed_time(connection, site.key)
        refit_occupancy_models(connection, site)
        audit.record_action(connection, site.key, admin, "delete replay", replay_id)
    backend.redis.delete(get_replay_key(site.id, replay_id))


def _delete_replay_day(
    connection: sa.Connection, site: StoredSite, replay_id: str, day: InputDay
) -> None:
    remainder = day._replace(windows=[row for row in day.windows if row.run_id != replay_id])
    if not remainder.windows:
        clear_results(connection, site, int(day.start), int(day.end))
    elif remainder.is_complete:
        remove_inputs(connection, site, day.start, day.end, replay_id)
        request_days(connection, site.key, REPROCESS, [day])
    else:
        own_hours, other_hours = (
            {get_period_bounds(row.time, HOUR_S, site.plan.timezone) for row in rows}
            for rows in (set(day.windows) - set(remainder.windows), remainder.windows)
        )
        if shared_hours := own_hours & other_hours:
            raise ConflictError(
                f"replay {replay_id} shares the hour from"
                f" {format_local_time(min(shared_hours)[0], site)} with figures that cannot be"
                f" recomputed, because {describe_missing_readings(site)}; delete the time range"
                " with `probetrack history delete`"
            )
        for start, end in sorted(own_hours):
            clear_results(connection, site, start, end)


def _load_replay_days(
    connection: sa.Connection, site: StoredSite, replay_id: str
) -> list[InputDay]:
    times = list_window_times(connection, site.key, input_windows.c.run == replay_id)
    return load_days(connection, site, times)
