"""Serve a site's requests for one key day, in one transaction.

While the live run can still add to the day, the result is provisional: the open visits' figures
are the live run's to add. A further request then waits for the watermark to pass the day.
"""

import logging
import math
import time
from typing import NamedTuple

import sqlalchemy as sa

from probetrack.analytics.periods import HOUR_S, WINDOW_S, expand_to_periods, get_period_bounds
from probetrack.application.enrolment import load_device_categories
from probetrack.application.head_counts import refit_occupancy_models
from probetrack.application.history import lock_history
from probetrack.common.errors import ConflictError
from probetrack.connections import Backend
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.store import recomputations, runs
from probetrack.store.areas import extend_validity
from probetrack.store.enrolled import list_pending_erasures
from probetrack.store.input_windows import (
    InputDay,
    load_archived_watermark,
    load_days,
    replace_burst_counts,
)
from probetrack.store.position_replacement import replace_positions
from probetrack.store.recomputations import AUTOMATIC, Recomputation
from probetrack.store.replays import defer_replays
from probetrack.store.rollup_queries import load_rollup_progress
from probetrack.store.rollup_replacement import replace_rollups
from probetrack.store.rollup_writes import add_burst_counts
from probetrack.store.sites import StoredSite, load_model, load_site, sites
from probetrack.store.zone_erasures import list_zone_erasures
from probetrack.worker.recomputation.day_results import LOOK_AHEAD_S, DayProcessor, DayResults
from probetrack.worker.stage import RunContext

# The live run has stored a window's sums once its watermark is this far past the window.
LIVE_FLUSH_MARGIN_S = 60.0
# After each recomputation, automatic ones wait for this multiple of its duration.
PAUSE_FACTOR = 3.0
PROGRESS_INTERVAL_S = 1.0

log = logging.getLogger(__name__)


class _LiveState(NamedTuple):
    watermark: float | None  # up to which its input is archived; None if it has no state
    has_input: bool


class _Task(NamedTuple):
    site: StoredSite
    enrolment_revision: int
    day: InputDay
    request_ids: list[int]
    request: Recomputation  # the union of the requests
    live: _LiveState

    @property
    def final_watermark(self) -> float:
        """The live watermark after which no more is added to the day."""
        return self.day.end + self.site.plan.tracking.visit_timeout_s + LOOK_AHEAD_S

    @property
    def open_watermark(self) -> float | None:
        """The live watermark, if the live run can still add to the day."""
        watermark = self.live.watermark
        is_open = watermark is not None and self.day.start <= watermark < self.final_watermark
        return watermark if is_open else None


def recompute_next_day(backend: Backend, site: StoredSite) -> bool:
    """Serve the oldest due request with the others of its day, and return whether there was one.

    Raise ConflictError if the site or the day's input changed meanwhile. The requests then remain.
    """
    start_time = time.monotonic()
    with backend.database.begin() as connection:
        due_ids = recomputations.list_due_ids(connection, site.key)
        if not (due_ids and recomputations.try_lock_recomputation(connection, site.key)):
            return False
        # On another connection, whose locks on the archive's partitions are released at once.
        with backend.database.connect() as task_connection:
            task_connection.execution_options(isolation_level="REPEATABLE READ")
            task = _load_task(task_connection, site.id, due_ids)
        if task is None:
            return False
        if task.day.is_complete:
            _recompute_day(backend, connection, task)
        else:
            message = "site %s: the day from %.0f was not recomputed, because readings are missing"
            log.info(message, site.id, task.day.start)
        recomputations.delete_requests(connection, site.key, task.request_ids)
        pause_s = PAUSE_FACTOR * (time.monotonic() - start_time)
        recomputations.delay_automatic_requests(connection, site.key, pause_s)
    return True


def _load_task(connection: sa.Connection, site_id: str, due_ids: list[int]) -> _Task | None:
    site = load_site(connection, site_id)
    # The archive may still have readings that these erasures will remove.
    if list_zone_erasures(connection, site.key) or list_pending_erasures(connection, site.key):
        return None
    live = _load_live_state(connection, site.key)
    requests = recomputations.load_requests(connection, site.key)
    active_ids = {run_id for _, run_id in runs.list_active_replays(connection, [site.key])}
    for request in (requests[key] for key in due_ids if key in requests):
        if not _is_ready(request, live):
            continue
        [day] = load_days(connection, site, [request.start])
        if any(window.run_id in active_ids for window in day.windows):
            continue
        start, end = request.start, min(request.end, day.end)
        included = {key: r for key, r in requests.items() if start <= r.start and r.end <= end}
        # A command waits for the refinement of its own origin.
        origin = next((r.origin for r in included.values() if r.origin != AUTOMATIC), AUTOMATIC)
        changed_until = max(r.changed_until for r in (request, *included.values()))
        request_ids = [key for key, r in requests.items() if key in included or r is request]
        union = Recomputation(origin, start, end, changed_until)
        revision = _load_enrolment_revision(connection, site.key)
        return _Task(site, revision, day, request_ids, union, live)
    return None


def _load_live_state(connection: sa.Connection, site_key: int) -> _LiveState:
    state = runs.load_run_state(connection, site_key, runs.LIVE)
    watermark = state.status.get("watermark") if state else None
    if watermark is not None:
        watermark = min(watermark, load_archived_watermark(connection, site_key) or watermark)
    return _LiveState(watermark, load_rollup_progress(connection, site_key).is_live_fresh)


def _is_ready(request: Recomputation, live: _LiveState) -> bool:
    if request.min_watermark is None or live.watermark is None:
        return True
    return live.watermark >= request.min_watermark or not (live.has_input or request.awaits_input)


def _load_enrolment_revision(connection: sa.Connection, site_key: int) -> int:
    return int(connection.scalar(sa.select(sites.c.enrolment).filter_by(key=site_key)) or 0)


def _recompute_day(backend: Backend, connection: sa.Connection, task: _Task) -> None:
    site, request, watermark = task.site, task.request, task.open_watermark
    start, end = expand_to_periods(request.start, request.end, HOUR_S, site.plan.timezone)
    max_time = math.inf
    if watermark is not None and task.live.has_input:
        max_time = watermark
        end = min(end, int((watermark - LIVE_FLUSH_MARGIN_S) // WINDOW_S * WINDOW_S))
    if start < end:
        results = _compute_results(backend, connection, task, start, end, max_time)
        _store_results(connection, task, start, end, results)
    if watermark is not None:
        follow_up = _build_follow_up(task, watermark, end)
        recomputations.request_recomputation(connection, site.key, follow_up)


def _compute_results(
    backend: Backend, connection: sa.Connection, task: _Task, start: int, end: int, max_time: float
) -> DayResults:
    site, next_report_time = task.site, 0.0

    def report_progress(fraction: float) -> None:
        nonlocal next_report_time
        if time.monotonic() >= next_report_time:
            next_report_time = time.monotonic() + PROGRESS_INTERVAL_S
            with backend.database.begin() as progress_connection:
                recomputations.save_progress(
                    progress_connection, site.key, task.request_ids, fraction
                )

    # Not the cached context, which the refinement job uses on another thread.
    model = load_model(connection, site.key, site.model_version)
    with backend.database.begin() as key_connection:
        categories = load_device_categories(key_connection, site, time.time())
    tracking_context = build_tracking_context(site.plan, model)
    context = RunContext(backend, site, tracking_context, AUTOMATIC, 0, categories=categories)
    processor = DayProcessor(connection, context, task.day, start, end)
    return processor.process_day(max_time, report_progress)


def _store_results(
    connection: sa.Connection, task: _Task, start: int, end: int, results: DayResults
) -> None:
    site = task.site
    lock_history(connection, site)
    [day] = load_days(connection, site, [task.day.start])
    inputs, expected_inputs = (
        {(row.time, row.run_id) for row in windows if row.time < end}
        for windows in (day.windows, task.day.windows)
    )
    if (
        load_site(connection, site.id).revision != site.revision
        or _load_enrolment_revision(connection, site.key) != task.enrolment_revision
        or not day.is_complete
        or inputs != expected_inputs
    ):
        raise ConflictError(f"the plan, enrolments or input of the day from {day.start} changed")
    replace_positions(connection, site.key, start, end, task.request.origin)
    extend_validity(connection, site.key, site.plan, start, end)
    # The roll-ups come last, because the live run's commits wait for them.
    replace_rollups(connection, site, start, end, results.deltas)
    changes = replace_burst_counts(connection, site.key, start, end, results.burst_counts)
    add_burst_counts(connection, site.key, *changes)
    # An interrupted replay would otherwise add its open visits again when it is resumed.
    defer_replays(connection, site.key, {run_id for _, run_id in inputs})
    refit_occupancy_models(connection, site)


def _build_follow_up(task: _Task, watermark: float, replaced_until: int) -> Recomputation:
    """Return the request that replaces what the live run has yet to finish."""
    request = task.request._replace(
        origin=AUTOMATIC, changed_until=min(task.request.changed_until, watermark)
    )
    if not task.live.has_input:
        # The open visits were ended here, so the live run counts them again when it continues.
        return request._replace(min_watermark=watermark + LIVE_FLUSH_MARGIN_S, awaits_input=True)
    for period in WINDOW_S, HOUR_S:
        timezone = task.site.plan.timezone
        period_end = expand_to_periods(0, request.changed_until, period, timezone)[1]
        if period_end > get_period_bounds(replaced_until, period, timezone)[0]:
            return request._replace(min_watermark=period_end + LIVE_FLUSH_MARGIN_S)
    return request._replace(min_watermark=task.final_watermark)
