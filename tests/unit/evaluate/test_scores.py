import numpy as np

from probetrack.common.records import POSITION
from probetrack.evaluate.scores import TRUTH, score_positions


def make_records(dtype, names, *rows):
    records = np.zeros(len(rows), dtype)
    for name, column in zip(names.split(), zip(*rows, strict=True), strict=False):
        records[name] = column
    return records


def test_scores_match_a_hand_calculation():
    positions = make_records(
        POSITION, "time device x y floor accuracy", (10, 1, 0, 0, 0, 5), (20, 1, 9, 9, 1, 1)
    )
    truth = make_records(
        TRUTH,
        "time device x y floor",
        (9, 1, 0, 0, 0),  # Before the first position.
        (19, 1, 3, 4, 0),  # Still the first position, and just within its radius.
        (19.999, 1, 9, 7, 0),  # The second, on the wrong floor.
        (30, 2, 0, 0, 0),  # Never located.
    )

    errors_m, result = score_positions(positions, truth)

    assert errors_m.tolist() == [20, 5, 17, 20]
    assert result == (15.5, 18.5, 20, 0.5, 0.25, 0.25)
    assert score_positions(positions[:0], truth[:1]).score == (20, 20, 20, 0, 0, 0)
