from dataclasses import replace

import numpy as np
import pytest

from probetrack.simulate.radios import RadioKind
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_empty_room

HOUR_S = 3_600
MIDNIGHT = DEFAULT_START - 12 * HOUR_S
VISITORS_ONLY = Scenario(people=1, start=MIDNIGHT + 7.5 * HOUR_S, duration_s=27 * HOUR_S)
SCENARIO = replace(VISITORS_ONLY, staff=3, assets=2, equipment=2, rotators=1, rotator_interval_s=10)


@pytest.fixture(scope="module")
def run():
    return Simulation(build_empty_room(), SCENARIO).run()


def test_non_visitors_change_no_visitor_and_only_staff_are_counted(run):
    visitors = Simulation(build_empty_room(), VISITORS_ONLY).run()

    is_visitor_reading = run.truth_of(run.readings)["kind"] < RadioKind.STAFF
    assert np.array_equal(run.readings[is_visitor_reading], visitors.readings)
    assert np.array_equal(run.people, visitors.people)
    assert np.array_equal(run.floor_counts - run.staff_floor_counts, visitors.floor_counts)
    hours = (run.count_times + 1 - MIDNIGHT) / HOUR_S % 24
    is_mismatch = run.staff_floor_counts.sum(axis=1) != 3 * ((hours >= 9) & (hours < 17))
    assert is_mismatch.sum() <= 1  # The sample at exactly 17:00 depends on rounding.
    assert np.all(np.diff(run.readings["time"]) >= 0)


def test_each_kind_has_its_own_hours_addresses_and_movement(run):
    def summarize_probes(kind):
        probes = run.probes[run.probes["kind"] == kind]
        hours = (probes["time"] - MIDNIGHT) / HOUR_S % 24
        positions_m = (probes["x"] + 1j * probes["y"]).round(6)
        is_stationary = len(np.unique(positions_m)) == len(np.unique(probes["radio"]))
        is_daytime = hours.min() >= 8.5 and hours.max() <= 17.5
        return len(np.unique(probes["device"])), is_daytime, is_stationary

    assert summarize_probes(RadioKind.STAFF) == (3, True, False)
    assert summarize_probes(RadioKind.ASSET) == (2, False, False)
    assert summarize_probes(RadioKind.EQUIPMENT) == (2, True, True)
    assert summarize_probes(RadioKind.ROTATOR) == (pytest.approx(9_720, rel=0.02), False, True)
