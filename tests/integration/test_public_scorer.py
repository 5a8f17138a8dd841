import importlib.util

import numpy as np
import pytest

from probetrack.common.records import POSITION
from probetrack.evaluate.scores import TRUTH, score_positions
from tests.support.rooms import START_TIME_S


@pytest.mark.parametrize("seed", range(20))
def test_scores_match_the_public_scorer(shared, seed):
    spec = importlib.util.spec_from_file_location("score", shared / "score.py")
    scorer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scorer)
    rng = np.random.default_rng(seed)
    positions, truth = np.zeros(rng.integers(0, 80), POSITION), np.zeros(rng.integers(2, 80), TRUTH)
    for rows in (positions, truth):
        # Few distinct times, so that ties and the boundary of the time tolerance occur.
        rows["time"] = START_TIME_S + rng.integers(0, 20, len(rows)) / 1000
        rows["device"], rows["floor"] = rng.integers(0, (4, 2), (len(rows), 2)).T
        rows["x"], rows["y"] = rng.uniform(0, 9, (2, len(rows))).round(2)
    positions["accuracy"] = rng.integers(0, 9, len(positions))
    scorer_inputs = [
        sorted((dict(zip(r.dtype.names, row)) for row in r.tolist()), key=lambda row: row["time"])  # noqa: B905
        for r in (positions, truth)
    ]

    actual = score_positions(positions, truth).score._asdict()

    assert {k: round(v, 2 if "_m" in k else 3) for k, v in actual.items()} == scorer.score(
        *scorer_inputs
    )
