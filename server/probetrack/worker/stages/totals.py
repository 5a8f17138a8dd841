"""Count a run's positions, and keep a histogram of their latency."""

import time

import numpy as np

from probetrack.common.records import NO_VISIT, CheckpointArrays
from probetrack.store.run_documents import LATENCY_BOUNDS_S, RunStatus
from probetrack.track.pipeline import Step
from probetrack.worker.stage import Outbox, RunContext, Stage


class TotalsStage(Stage):
    holds_device_state = False

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._totals = {
            "positions": np.zeros((), np.int64),
            "passers_by": np.zeros((), np.int64),
            "latency_counts": np.zeros(len(LATENCY_BOUNDS_S) + 1, np.int64),
            "latency_sum_s": np.zeros(()),
        }

    def process_step(self, step: Step, outbox: Outbox) -> None:
        if not len(step.positions):
            return
        inside_count = np.count_nonzero(step.positions["visit"] != NO_VISIT)
        latency_s = np.maximum(time.time() - step.positions["time"], 0)
        bucket_indexes = np.searchsorted(LATENCY_BOUNDS_S, latency_s)
        self._totals["positions"] += inside_count
        self._totals["passers_by"] += len(latency_s) - inside_count
        self._totals["latency_counts"] += np.bincount(
            bucket_indexes, minlength=len(LATENCY_BOUNDS_S) + 1
        )
        self._totals["latency_sum_s"] += latency_s.sum()

    def get_status(self) -> RunStatus:
        return RunStatus(
            positions=int(self._totals["positions"]),
            passers_by=int(self._totals["passers_by"]),
            latency_counts=self._totals["latency_counts"].tolist(),
            latency_sum_s=float(self._totals["latency_sum_s"]),
        )

    def create_checkpoint(self) -> CheckpointArrays:
        return self._totals

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        self._totals |= {name: saved[name] for name in self._totals if name in saved}
        return []
