"""Smooth a recording's visits as they end, so that memory does not grow with its length."""

import numpy as np

from probetrack.common.records import (
    BURST,
    MEASUREMENT,
    NO_VISIT,
    POSITION,
    BurstArray,
    Bursts,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.vectors import select_measurements
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.pipeline import Step
from probetrack.track.smoothing.forward_backward import CONTEXT_BURSTS, refine_visits

# Once an open visit has this many buffered bursts, its older ones are smoothed and emitted.
MAX_BUFFERED_BURSTS = 512


class StreamingSmoother:
    """Buffers the live positions and bursts of open visits."""

    def __init__(self, tracking_context: TrackingContext) -> None:
        self._tracking_context = tracking_context
        self._positions = np.zeros(0, POSITION)
        self._bursts = Bursts(np.zeros(0, BURST), np.zeros(0, MEASUREMENT))
        # Rows that were already returned, and remain only as context for later ones.
        self._is_emitted = np.zeros(0, np.bool_)

    def process_step(self, step: Step) -> PositionArray:
        """Return the smoothed positions that are now final, and the step's passers-by."""
        new_bursts = step.bursts.rows.copy()
        new_bursts["first"] += len(self._bursts.measurements)
        burst_rows = np.concatenate([self._bursts.rows, new_bursts])
        measurements = np.concatenate([self._bursts.measurements, step.bursts.measurements])
        positions = np.concatenate([self._positions, step.positions])
        is_emitted = np.concatenate([self._is_emitted, np.zeros(len(new_bursts), np.bool_)])

        visits = positions["visit"]
        has_ended = np.isin(visits, step.ended_visits["visit"]) | (visits == NO_VISIT)
        visit_size, later_count = _count_visit_rows(visits)
        is_due = has_ended | (visit_size >= MAX_BUFFERED_BURSTS)
        is_final = is_due & ~is_emitted & (has_ended | (later_count >= CONTEXT_BURSTS))
        refined = refine_visits(
            self._tracking_context,
            positions[is_due],
            Bursts(burst_rows[is_due], measurements),
            step.online_mask,
        )

        is_retained = ~is_due | (~has_ended & (later_count < 2 * CONTEXT_BURSTS))
        self._positions = positions[is_retained]
        self._is_emitted = (is_emitted | is_final)[is_retained]
        self._bursts = _compact_bursts(burst_rows[is_retained], measurements)
        return refined.compress(is_final[is_due])

    def get_buffered_devices(self) -> Ints:
        return np.unique(self._positions["device"])


def _count_visit_rows(visits: Ints) -> tuple[Ints, Ints]:
    """Return, for each row, the number of rows in its visit and the number that follow it."""
    _, visit_index, row_counts = np.unique(visits, return_inverse=True, return_counts=True)
    rank = np.empty(len(visits), np.int64)
    rank[np.argsort(visit_index, kind="stable")] = np.arange(len(visits))
    return row_counts[visit_index], np.cumsum(row_counts)[visit_index] - 1 - rank


def _compact_bursts(bursts: BurstArray, measurements: MeasurementArray) -> Bursts:
    """Drop the measurements that `bursts` do not refer to, and update `first` in place."""
    selected = select_measurements(bursts, measurements)
    bursts["first"] = np.cumsum(bursts["count"]) - bursts["count"]
    return Bursts(bursts, selected)
