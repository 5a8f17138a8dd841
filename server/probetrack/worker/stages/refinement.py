"""Queue visits for refinement, and keep the late readings that it can use."""

import time
from functools import partial

import numpy as np

from probetrack.common.identifiers import get_visit_start_times
from probetrack.common.records import NO_VISIT, Ints, PositionArray, ReadingArray
from probetrack.store.copy import copy_rows
from probetrack.store.refined import encode_late_readings, late_readings, queue_visits
from probetrack.track.pipeline import Step
from probetrack.track.validation import ReadingStatus
from probetrack.worker.privacy_filter import PositionPrivacyFilter
from probetrack.worker.stage import Outbox, RunContext, Stage

# An open visit is refined in segments of this length.
SEGMENT_S = 900.0


class RefinementStage(Stage):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        # A late reading has no position, so it could be from a private zone.
        self._stores_late_readings = PositionPrivacyFilter(context.site.plan).allows_every_position
        # Not checkpointed: a segment that is missed is refined with the next one.
        self._long_visits: set[int] = set()
        self._segment_index = np.nan

    def process_readings(
        self, readings: ReadingArray, reading_statuses: Ints, outbox: Outbox
    ) -> None:
        if self._stores_late_readings and (is_late := reading_statuses == ReadingStatus.LATE).any():
            rows = encode_late_readings(self.context.site, readings.compress(is_late), time.time())
            outbox.writes.append(lambda connection: copy_rows(connection, late_readings.name, rows))

    def process_step(self, step: Step, outbox: Outbox) -> None:
        if not (self.context.site.plan.privacy.keeps_tracks and self.context.stores_results):
            return
        # Skip visits of one position, which precedes the visit's start: smoothing needs later ones.
        self._queue_visits(_select_visits_by_age(step.ended_visits, 0), np.inf, outbox)
        if self.context.is_live:
            self._long_visits.update(_select_visits_by_age(step.positions, SEGMENT_S).tolist())
            if step.watermark // SEGMENT_S != self._segment_index:
                self._queue_visits(np.array(sorted(self._long_visits)), step.watermark, outbox)
                self._segment_index, self._long_visits = step.watermark // SEGMENT_S, set()

    def _queue_visits(self, visits: Ints, until: float, outbox: Outbox) -> None:
        if len(visits):
            site_key, run_id = self.context.site.key, self.context.run_id
            outbox.writes.append(
                partial(queue_visits, site_key=site_key, run_id=run_id, visits=visits, until=until)
            )


def _select_visits_by_age(positions: PositionArray, age_s: float) -> Ints:
    """Return the visit of each position that is at least `age_s` after the visit's start."""
    visits = positions["visit"]
    selected_visits: Ints = visits[
        (visits != NO_VISIT) & (positions["time"] - get_visit_start_times(visits) >= age_s)
    ]
    return selected_visits
