import numpy as np

from probetrack.track.validation import ReadingStatus, count_skipped_readings


def test_each_rejection_is_counted_under_its_published_key():
    statuses = np.repeat(list(ReadingStatus), [9, 1, 2, 3, 4, 5])

    assert ReadingStatus.ACCEPTED.key == "accepted"
    assert count_skipped_readings(statuses) == {
        "unknown_sniffer": 1,
        "impossible_rssi": 2,
        "impossible_time": 3,
        "unplaced_sniffer": 4,
        "late": 5,
    }
