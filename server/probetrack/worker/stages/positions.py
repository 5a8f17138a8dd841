"""Store each position that the privacy filter allows, and publish it on the live feed."""

import time

import numpy as np

from probetrack.common.records import (
    NO_VISIT,
    Bools,
    Bursts,
    Ints,
    PositionArray,
)
from probetrack.common.tabular import build_position_table, format_visit_ids
from probetrack.store.copy import copy_rows
from probetrack.store.positions import encode_positions, positions
from probetrack.stream.feed import FeedMessage, publish_message
from probetrack.track.pipeline import Step
from probetrack.worker.privacy_filter import PositionPrivacyFilter
from probetrack.worker.stage import Outbox, RunContext, Stage

# Only rows with `opens` are indexed by device. A visit's first row may be withheld, or deleted
# before the others, so one more row of each visit and device is marked in each such period.
REINDEX_PERIOD_S = 300
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # The odd multiplier of the hash of (visit, device).


class PositionStage(Stage):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._privacy_filter = PositionPrivacyFilter(context.site.plan)
        self._period_index = 0.0
        # The sorted hashes marked in this period. The initial 0 keeps the array non-empty.
        self._marked_hashes = np.zeros(1, np.int64)

    def process_step(self, step: Step, outbox: Outbox) -> None:
        site, labels, epoch = self.context.site, self.context.labels, self.context.epoch
        if not site.plan.privacy.keeps_tracks or not (
            len(step.positions) or len(step.ended_visits)
        ):
            return
        is_allowed = self._privacy_filter.get_allowed_mask(step.positions)
        rows, now = step.positions.compress(is_allowed), time.time()
        if len(rows) and self.context.stores_results:
            self._mark_indexed_rows(rows, now)
            bursts = Bursts(step.bursts.rows.compress(is_allowed), step.bursts.measurements)
            replayed = not self.context.is_live
            encoded_rows = encode_positions(site, rows, bursts, labels, now, replayed=replayed)
            outbox.writes.append(
                lambda connection: copy_rows(connection, positions.name, encoded_rows)
            )
        removed_visits = np.concatenate(
            [step.ended_visits["visit"], _find_hidden_visits(step.positions, is_allowed)]
        )
        if len(rows) or len(removed_visits):
            table = build_position_table(rows, site.plan.floor_ids, labels)
            message = FeedMessage(False, table, format_visit_ids(removed_visits).to_list())
            outbox.post_commit_actions.append(
                lambda redis: publish_message(redis, site.id, epoch, message)
            )

    def _mark_indexed_rows(self, rows: PositionArray, now: float) -> None:
        if now // REINDEX_PERIOD_S != self._period_index:
            self._period_index, self._marked_hashes = now // REINDEX_PERIOD_S, np.zeros(1, np.int64)
        unmarked_indexes = np.flatnonzero(~rows["opens"])
        hashes, first_indexes = np.unique(
            (rows["visit"] + _HASH_MULTIPLIER * rows["device"])[unmarked_indexes], return_index=True
        )
        insert_indexes = np.searchsorted(self._marked_hashes, hashes)
        is_new = self._marked_hashes.take(insert_indexes, mode="clip") != hashes
        rows["opens"][unmarked_indexes[first_indexes[is_new]]] = True
        if is_new.any():
            self._marked_hashes = np.insert(
                self._marked_hashes, insert_indexes[is_new], hashes[is_new]
            )


def _find_hidden_visits(positions: PositionArray, is_allowed: Bools) -> Ints:
    """Return the visits whose newest row is withheld: clients must drop their older position."""
    if (is_allowed | (positions["visit"] == NO_VISIT)).all():
        return np.zeros(0, np.int64)
    visits, newest_indexes = np.unique(positions["visit"][::-1], return_index=True)
    hidden_visits: Ints = visits[~is_allowed[::-1][newest_indexes] & (visits != NO_VISIT)]
    return hidden_visits
