"""Run a method over a recording, timed and scored."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probetrack.common.records import Floats, PositionArray, ReadingArray
from probetrack.evaluate.scores import Score, TruthArray, score_positions
from probetrack.radio.tracking_context import TrackingContext
from probetrack.track.methods import LOCATORS, TRACKERS
from probetrack.track.pipeline import Pipeline
from probetrack.track.smoothing.streaming import StreamingSmoother

REFINED_METHOD = "refined"
METHOD_NAMES = [*TRACKERS, *LOCATORS, REFINED_METHOD]
WARM_UP_READINGS = 500
TABLE_COLUMNS = (
    "Method",
    "Mean (m)",
    "Median (m)",
    "90% (m)",
    "Located",
    "Right floor",
    "Within accuracy",
    "Fixes",
    "Fixes a second",
)


class Trial(NamedTuple):
    name: str
    positions: PositionArray
    errors_m: Floats  # for each truth row
    score: Score
    fixes_per_s: float  # of processor time


def run_trial(
    tracking_context: TrackingContext, name: str, readings: ReadingArray, truth: TruthArray
) -> Trial:
    """Run and score the method `name`; REFINED_METHOD is the site's method plus refinement."""
    pipeline = Pipeline(tracking_context, None if name == REFINED_METHOD else name)

    def compute_positions(readings: ReadingArray) -> PositionArray:
        smoother, steps = StreamingSmoother(tracking_context), pipeline.process_recording(readings)
        return np.concatenate(
            [smoother.process_step(s) if name == REFINED_METHOD else s.positions for s in steps]
        )

    # Loading kernels and training classifiers happen once, and would dominate a short run's time.
    initial_state = {key: array.copy() for key, array in pipeline.create_checkpoint().items()}
    compute_positions(readings[:WARM_UP_READINGS])
    pipeline.restore_checkpoint(initial_state)
    start_cpu_s = time.process_time()
    positions = compute_positions(readings)
    cpu_time_s = max(time.process_time() - start_cpu_s, 1e-6)
    return Trial(name, positions, *score_positions(positions, truth), len(positions) / cpu_time_s)


def format_rate(per_s: float) -> str:
    """Round to two significant digits, the precision of the timing."""
    return f"{float(f'{per_s:.2g}'):,.0f}"


def format_table_rows(trials: Sequence[Trial]) -> list[list[str]]:
    """Return one row of cells for each trial, in the order of TABLE_COLUMNS."""
    return [
        [
            trial.name,
            f"{trial.score.mean_m:.2f}",
            f"{trial.score.median_m:.2f}",
            f"{trial.score.p90_m:.2f}",
            f"{trial.score.located:.1%}",
            f"{trial.score.right_floor:.1%}",
            f"{trial.score.within_accuracy:.1%}",
            f"{len(trial.positions):,}",
            format_rate(trial.fixes_per_s),
        ]
        for trial in trials
    ]


def format_score_table(trials: Sequence[Trial]) -> str:
    rows = [TABLE_COLUMNS, *format_table_rows(trials)]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, metrics, widths, strict=False)])
        for name, *metrics in rows
    )
