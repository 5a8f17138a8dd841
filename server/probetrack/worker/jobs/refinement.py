"""Refine queued visits, within a fraction of one CPU core."""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import sqlalchemy as sa

from probetrack.common.errors import ConflictError
from probetrack.common.records import Bools
from probetrack.connections import Backend
from probetrack.radio.tracking_context import TrackingContext
from probetrack.store import refined
from probetrack.store.bursts import PositionHistory, load_visit_history
from probetrack.store.positions import filter_stored_visits
from probetrack.store.runs import LIVE
from probetrack.store.sites import StoredSite, load_site, lock_site
from probetrack.store.zone_erasures import list_zone_erasures
from probetrack.track.bursts import MAX_BURST_S
from probetrack.track.late_readings import merge_late_readings
from probetrack.track.smoothing.forward_backward import refine_visits
from probetrack.worker.job import Job
from probetrack.worker.privacy_filter import PositionPrivacyFilter
from probetrack.worker.tracking_contexts import load_tracking_context

MAX_CPU_FRACTION = 0.25
# A live visit that has been queued for this long is skipped. A replay's visits never are.
LIVE_QUEUE_TIMEOUT = timedelta(minutes=10)
TIME_SLICE_S = 2.0  # for one site, before the job continues with the next
MAX_ROWS = 50_000
# How much of the track on either side of a segment is loaded with it.
OVERLAP_S = 120.0


def refine_queued_visits(backend: Backend, site: StoredSite) -> None:
    # The rollback returns the task to the queue, and the next call has the new plan.
    with suppress(ConflictError):
        _refine_tasks(backend, site)


def _refine_tasks(backend: Backend, site: StoredSite) -> None:
    deadline = time.monotonic() + TIME_SLICE_S
    while time.monotonic() < deadline:
        start_cpu_time = time.thread_time()
        with backend.database.begin() as connection:
            if list_zone_erasures(connection, site.key):  # Its rows must not be refined.
                return
            if (task := refined.pop_task(connection, site.key)) is None:
                return
            is_within_timeout = (
                task.run != LIVE or datetime.now(UTC) - task.queued < LIVE_QUEUE_TIMEOUT
            )
            if is_within_timeout:
                _refine_rows(connection, site, task.visits, task.until - OVERLAP_S)
            if task.until == math.inf:
                refined_count = len(task.visits) if is_within_timeout else 0
                skipped_count = len(task.visits) - refined_count
                refined.add_totals(
                    connection, site.key, refined_count=refined_count, skipped_count=skipped_count
                )
        if task.run == LIVE:
            cpu_time_s = time.thread_time() - start_cpu_time
            time.sleep(min(cpu_time_s * (1 / MAX_CPU_FRACTION - 1), TIME_SLICE_S * 5))


def _refine_rows(
    connection: sa.Connection, site: StoredSite, visits: list[int], until: float
) -> None:
    """Refine the rows before `until` that are not refined yet, in batches of about MAX_ROWS."""
    tracking_context = load_tracking_context(connection, site)
    refined_time_by_visit = refined.load_last_refined_times(connection, site.key, visits)
    refined_times = np.array([refined_time_by_visit.get(visit, 0.0) for visit in sorted(visits)])
    start = float(refined_times.min())
    while start < until:
        history = load_visit_history(connection, site, visits, start - OVERLAP_S, limit=MAX_ROWS)
        rows, end = history.positions, until
        if not len(rows):
            return
        if history.is_truncated:
            if len(visits) > 1:
                for visit_subset in (visits[::2], visits[1::2]):
                    _refine_rows(connection, site, visit_subset, until)
                return
            end = min(until, float(np.quantile(rows["time"], 0.9)))
        row_refined_times = refined_times[np.searchsorted(sorted(visits), rows["visit"])]
        is_selected = (
            (rows["time"] > row_refined_times) & (rows["time"] >= start) & (rows["time"] < end)
        )
        _smooth_and_save_rows(connection, site, tracking_context, history, is_selected)
        start = end if end > start else until


def _smooth_and_save_rows(
    connection: sa.Connection,
    site: StoredSite,
    tracking_context: TrackingContext,
    history: PositionHistory,
    is_selected: Bools,
) -> None:
    live_positions = history.positions
    time_range = (
        live_positions["time"].min() - MAX_BURST_S,
        live_positions["time"].max() + MAX_BURST_S,
    )
    late_readings = refined.load_late_readings(
        connection, site, np.unique(live_positions["device"]), *time_range
    )
    rows = refine_visits(
        tracking_context, live_positions, merge_late_readings(history.bursts, late_readings)
    )
    is_selected = is_selected & PositionPrivacyFilter(site.plan).get_allowed_mask(rows)
    # An erasure takes the same lock, so it either sees these rows or has deleted the live ones.
    lock_site(connection, site.key)
    if load_site(connection, site.id).revision != site.revision:
        raise ConflictError(f"revision={site.revision} is outdated, and so are its private zones")
    is_selected &= np.isin(
        rows["visit"], filter_stored_visits(connection, site.key, np.unique(rows["visit"]).tolist())
    )
    if is_selected.any():
        refined.save_refined_positions(
            connection, site, rows.compress(is_selected), history.stored_us[is_selected]
        )


JOB = Job(0.5, refine_queued_visits)
