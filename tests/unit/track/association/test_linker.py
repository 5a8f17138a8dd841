import numpy as np
import pytest

from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.days import get_key_day_bounds
from tests.support.rooms import ROOM, START_TIME_S, make_room_burst
from tests.support.tracking import (
    override_tracking_settings,
    track_in_one_batch,
    use_counting_tracker,
)

KEY_CHANGE_OFFSET_S = get_key_day_bounds(START_TIME_S, ROOM.day_schedule)[1] - START_TIME_S


def make_burst(offset_s, device, position_m=(4, 4), signature=5, randomized=True, sequence=-1):
    readings = make_room_burst(START_TIME_S + offset_s, device, *position_m)
    readings["signature"], readings["randomized"] = signature, randomized
    readings["sequence"] = sequence
    return readings


def label_visits(*bursts, site=ROOM):
    """Return one letter per burst, such that bursts of the same visit have the same letter."""
    visit_ids = track_in_one_batch(build_tracking_context(site), np.concatenate(bursts))[0]["visit"]
    return "".join("abcdefgh"[i] for i in np.unique(visit_ids, return_inverse=True)[1])


@pytest.fixture
def counting_tracker(monkeypatch):
    use_counting_tracker(monkeypatch)


def test_filter_state_continues_across_the_addresses_of_a_scan():
    tracking_context, offsets_s = build_tracking_context(ROOM), [0, 0.3, 0.6]

    linked, ended_visits = track_in_one_batch(
        tracking_context, np.concatenate([make_burst(s, i) for i, s in enumerate(offsets_s)])
    )

    single_address, _ = track_in_one_batch(
        tracking_context, np.concatenate([make_burst(s, 0) for s in offsets_s])
    )
    assert linked["device"].tolist() == [0, 1, 2] and linked["opens"].all()
    assert ended_visits["device"].tolist() == [2]
    assert linked[["visit", "x", "y", "method"]].tolist() == (
        single_address[["visit", "x", "y", "method"]].tolist()
    )


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (make_burst(0, 1), make_burst(0.1, 2), "aa"),
        (make_burst(0, 1), make_burst(0.1, 2, signature=6), "ab"),
        (make_burst(0, 1, randomized=False), make_burst(0.1, 2), "ab"),
        (make_burst(0, 1), make_burst(0.1, 2, randomized=False), "ab"),
        (make_burst(0, 1), make_burst(0, 2), "ab"),
        (make_burst(0, 1, (1, 1)), make_burst(0.1, 2, (19, 14)), "ab"),
        (make_burst(0, 1, sequence=9), make_burst(121, 2, sequence=10), "ab"),
        (
            make_burst(KEY_CHANGE_OFFSET_S - 0.05, 1),
            make_burst(KEY_CHANGE_OFFSET_S + 0.05, 2),
            "ab",
        ),
    ],
    ids=[
        "match",
        "other signature",
        "from fixed address",
        "to fixed address",
        "simultaneous",
        "outside distance gate",
        "outside window",
        "key change",
    ],
)
def test_gating_rules_reject_impossible_links(counting_tracker, first, second, expected):
    assert label_visits(first, second) == expected


def test_link_addresses_false_disables_linking(counting_tracker):
    site = override_tracking_settings(ROOM, link_addresses=False)

    assert label_visits(make_burst(0, 1), make_burst(0.1, 2), site=site) == "ab"


def test_equal_candidates_are_linked_only_by_a_continued_sequence_number(counting_tracker):
    candidates = make_burst(0, 1, sequence=2_000), make_burst(0, 2, sequence=4_090)

    assert label_visits(*candidates, make_burst(3, 3, sequence=700)) == "abc"
    assert label_visits(*candidates, make_burst(3, 3, sequence=6)) == "abb"
