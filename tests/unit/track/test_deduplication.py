import numpy as np

from probetrack.track.deduplication import PseudonymMatcher, merge_readings
from tests.support.rooms import START_TIME_S, make_room_burst, make_room_walks


def test_a_reading_is_identified_to_the_millisecond_and_the_first_run_is_kept():
    live, replayed = make_room_burst(100.00012, 1, 5, 5), make_room_burst(100.0, 1, 6, 6)

    merged = merge_readings([live[:4], replayed])

    assert merged.tolist() == [*replayed[4:].tolist(), *live[:4].tolist()]


def test_one_run_keeps_frames_that_share_a_time_but_not_exact_repeats():
    first, second = make_room_burst(100, 1, 5, 5), make_room_burst(100, 1, 7, 6)

    merged = merge_readings([np.concatenate([first, second, first])])

    assert merged.tolist() == [*first.tolist(), *second.tolist()]


def test_only_pseudonyms_with_the_same_readings_are_matched():
    readings, other_readings = make_room_walks(1), make_room_walks(2, start=START_TIME_S + 35)
    other_readings["device"] += 100
    rehashed = readings[len(readings) // 2 :].copy()
    rehashed["device"] += 10
    later_run, matcher = np.concatenate([rehashed, other_readings]), PseudonymMatcher()

    matcher.add_readings([readings[readings["sniffer"] > 1], later_run])
    matcher.replace_pseudonyms(later_run)

    expected = [*(rehashed["device"] - 10), *other_readings["device"]]
    assert later_run["device"].tolist() == expected
