import numpy as np
import pytest

from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_empty_room, build_venue
from probetrack.track.pipeline import Pipeline
from tests.support.phones import overlap_recordings, read_phones, score_links
from tests.support.tracking import (
    track_in_one_batch,
    use_counting_tracker,
)


@pytest.fixture
def counting_tracker(monkeypatch):
    use_counting_tracker(monkeypatch)


@pytest.mark.parametrize(
    ("people", "duration_s", "min_recall"), [(20, 3_600, 0.5), (200, 600, 0.4)]
)
def test_link_precision_and_recall_in_a_simulated_venue(
    counting_tracker, people, duration_s, min_recall
):
    site = build_venue(people)
    run = Simulation(site, Scenario(people=people, seed=501, duration_s=duration_s)).run()

    positions = np.concatenate(
        [
            s.positions
            for s in Pipeline(build_tracking_context(site)).process_recording(run.readings)
        ]
    )

    score = score_links(positions, run.truth_of(positions)["radio"])
    assert score.precision >= 0.95 and score.recall >= min_recall


def test_link_precision_on_eleven_real_phones(counting_tracker, shared):
    readings, phone_by_address = overlap_recordings(read_phones().values(), seed=501)

    positions, _ = track_in_one_batch(build_tracking_context(build_empty_room()), readings)

    score = score_links(
        positions, np.array([phone_by_address[d] for d in positions["device"].tolist()])
    )
    assert score.device_count == 11 and score.precision >= 0.95
    assert score.visit_count < score.address_count / 2
