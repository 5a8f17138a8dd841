"""Add each step to the roll-ups, in the transaction that stores its positions."""

import math
from functools import partial

from probetrack.analytics.aggregation.aggregator import RollupAggregator
from probetrack.application.head_counts import refit_occupancy_models
from probetrack.common.records import NO_VISIT, CheckpointArrays, Ints
from probetrack.store.rollup_writes import add_burst_counts, add_rollup_delta
from probetrack.track.pipeline import Step
from probetrack.worker.stage import Outbox, RunContext, Stage


def create_aggregator(context: RunContext, *, is_live: bool) -> RollupAggregator:
    """Build the aggregator of a run or of a recomputation, so that the two cannot differ."""
    usable = context.tracking_context.radio.usable
    return RollupAggregator(
        context.site.plan,
        usable,
        is_live=is_live,
        categories=context.categories,
        tracking_context=context.tracking_context,
    )


class AnalyticsStage(Stage):
    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._aggregator = create_aggregator(context, is_live=context.is_live)

    def process_step(self, step: Step, outbox: Outbox) -> None:
        if not self.context.stores_results:
            return
        site, is_live = self.context.site, self.context.is_live
        if len(step.positions):
            inside_count = int((step.positions["visit"] != NO_VISIT).sum())
            outside_count = len(step.positions) - inside_count
            outbox.writes.append(
                lambda connection: add_burst_counts(
                    connection, site.key, inside_count, outside_count
                )
            )
        if (delta := self._aggregator.process_step(step)) is not None:
            outbox.writes.append(partial(add_rollup_delta, site=site, delta=delta, is_live=is_live))
        if step.watermark == math.inf:
            outbox.writes.append(partial(refit_occupancy_models, site=site))

    def erase_devices(self, devices: Ints) -> None:
        self._aggregator.erase_devices(devices)

    def create_checkpoint(self) -> CheckpointArrays:
        return self._aggregator.create_checkpoint()

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        return self._aggregator.restore_checkpoint(saved)
