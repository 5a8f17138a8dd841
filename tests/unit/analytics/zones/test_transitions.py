import numpy as np

from probetrack.analytics.zones.transitions import ZoneTransitionDetector
from tests.support.zone_plans import TWO_ZONE_SITE, build_hall, build_positions, build_rectangle

DEVICE, START = 7, 1_700_000_000.0


def run_steps(detector, steps, start=START):
    """Process one (x or None, visit) pair every 10 s, and return the transitions."""
    transitions = []
    for index, (x, visit) in enumerate(steps):
        now = start + 10 * index
        positions = build_positions([] if x is None else [x, 80], 50, 1, visit=visit)
        positions["time"], positions["device"][:1] = now, DEVICE
        transitions += detector.detect_transitions(positions, now + 1, is_online=True)
    return [
        (transition.entered, transition.zone, transition.time - START) for transition in transitions
    ]


def test_a_device_enters_changes_zone_and_exits_after_the_timeout():
    detector = ZoneTransitionDetector(TWO_ZONE_SITE, [DEVICE, 9])
    transitions = run_steps(detector, [(20, 1), (20, 1), (80, 1), *[(None, 0)] * 59])
    assert transitions == [
        (True, None, 0),
        (True, "west", 0),
        (False, "west", 20),
        (True, "east", 20),
    ]
    assert detector.get_current_zones([DEVICE, 9]) == {DEVICE: ["east"], 9: None}

    assert run_steps(detector, [(None, 0)], START + 620) == [(False, "east", 20), (False, None, 20)]
    assert detector.get_current_zones([DEVICE]) == {DEVICE: None}
    assert not len(detector.create_checkpoint()["seen"])


def test_a_new_visit_at_the_key_change_causes_no_transition():
    transitions = run_steps(
        ZoneTransitionDetector(TWO_ZONE_SITE, [DEVICE]), [(20, 1)] * 5 + [(20, 2)] * 100
    )
    assert transitions == [(True, None, 0), (True, "west", 0)]


def test_an_outage_causes_no_exit():
    detector = ZoneTransitionDetector(TWO_ZONE_SITE, [DEVICE])
    run_steps(detector, [(20, 1)])
    for second in range(1_000):
        assert not detector.detect_transitions(
            build_positions([], 0, 0), START + second, is_online=False
        )
    assert not run_steps(detector, [(None, 0), (None, 0), (20, 2)], START + 36_000)


def test_a_private_zone_causes_no_zone_transition():
    site = build_hall(
        100, 100, ["wc"], wc=build_rectangle(0, 0, 30, 100), wing=build_rectangle(0, 0, 50, 100)
    )
    detector = ZoneTransitionDetector(site, [DEVICE])
    assert run_steps(detector, [(10, 1)] * 100) == [(True, None, 0)]
    assert detector.get_current_zones([DEVICE]) == {DEVICE: []}


def test_a_passer_by_causes_no_entry():
    assert not run_steps(ZoneTransitionDetector(TWO_ZONE_SITE, [DEVICE]), [(20, 0)] * 3)


def test_restore_drops_devices_that_are_no_longer_enrolled():
    before = ZoneTransitionDetector(TWO_ZONE_SITE, [DEVICE])
    run_steps(before, [(20, 1)])
    kept, removed = (
        ZoneTransitionDetector(TWO_ZONE_SITE, [3, DEVICE]),
        ZoneTransitionDetector(TWO_ZONE_SITE, [3]),
    )
    for detector in kept, removed:
        detector.restore_checkpoint(before.create_checkpoint())

    assert not run_steps(kept, [(20, 1)], START + 10)
    assert not run_steps(removed, [(None, 0)] * 100, START + 10)
    assert not any(np.size(removed.create_checkpoint()[name]) for name in ("seen", "zone_visits"))


def test_an_erased_device_causes_a_new_entry():
    detector = ZoneTransitionDetector(TWO_ZONE_SITE, [DEVICE])
    first = run_steps(detector, [(20, 1)])
    detector.erase_devices(np.array([DEVICE]))
    assert run_steps(detector, [(20, 2)]) == first == [(True, None, 0), (True, "west", 0)]
