"""Errors against ground truth, by the rules of the IPIN competitions."""

import statistics
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from probetrack.common.records import Floats, PositionArray
from probetrack.common.tabular import ACCURACY_DECIMALS, COORDINATE_DECIMALS

UNLOCATED_ERROR_M = 20.0
WRONG_FLOOR_PENALTY_M = 15.0
# Files give times to the millisecond.
TIME_TOLERANCE_S = 0.002

TRUTH = np.dtype([("time", "f8"), ("device", "i8"), ("x", "f8"), ("y", "f8"), ("floor", "i2")])
type TruthArray = NDArray[Any]


class Score(NamedTuple):
    """The field names are those of the public scorer's output."""

    mean_m: float
    median_m: float
    p90_m: float
    located: float  # this and the rest are fractions of all truth rows
    right_floor: float
    within_accuracy: float


class ScoredErrors(NamedTuple):
    errors_m: Floats  # for each truth row, penalties included
    score: Score


def score_positions(positions: PositionArray, truth: TruthArray) -> ScoredErrors:
    """Score each truth row against its device's newest position at or before that time.

    Every truth row counts, so a method cannot lower its error by omitting positions.
    """
    truth_keys = pl.DataFrame({"time": truth["time"] + TIME_TOLERANCE_S, "device": truth["device"]})
    position_keys = pl.DataFrame({"time": positions["time"], "device": positions["device"]})
    pairs = (
        truth_keys.with_row_index("row")
        .sort("time")
        .join_asof(
            position_keys.with_row_index("newest").sort("time", maintain_order=True),
            on="time",
            by="device",
            check_sortedness=False,
        )
        .drop_nulls("newest")
    )
    rows = pairs["row"].to_numpy()
    matched_truth, estimates = truth[rows], positions[pairs["newest"].to_numpy()]
    # Rounded as in a positions file, so that scoring that file gives the same metrics.
    distances_m = np.hypot(
        *(estimates[axis].round(COORDINATE_DECIMALS) - matched_truth[axis] for axis in "xy")
    )
    covered = distances_m <= estimates["accuracy"].astype(float).round(ACCURACY_DECIMALS)
    right_floor = estimates["floor"] == matched_truth["floor"]
    errors_m = np.full(len(truth), UNLOCATED_ERROR_M)
    errors_m[rows] = distances_m + WRONG_FLOOR_PENALTY_M * ~right_floor
    p90_m = statistics.quantiles(errors_m.tolist(), n=10)[-1] if len(truth) > 1 else errors_m[0]
    fractions = (int(count) / len(truth) for count in (len(rows), right_floor.sum(), covered.sum()))
    score = Score(float(errors_m.mean()), float(np.median(errors_m)), float(p90_m), *fractions)
    return ScoredErrors(errors_m, score)
