import numpy as np

from probetrack.track.bursts import assemble_all_bursts
from probetrack.track.late_readings import merge_late_readings
from tests.support.rooms import make_room_burst


def test_late_readings_join_only_their_own_burst():
    first, second, other = (
        make_room_burst(10, 1, 5, 5),
        make_room_burst(20, 1, 9, 5),
        make_room_burst(20, 2, 15, 5),
    )
    duplicate, unmatched = second[:1].copy(), make_room_burst(15, 1, 1, 1)
    duplicate["rssi"] -= 6
    on_time = assemble_all_bursts(np.concatenate([first, second[:2], other]), 6)

    merged = merge_late_readings(on_time, np.concatenate([second[2:], duplicate, unmatched]))

    expected = assemble_all_bursts(np.concatenate([first, second, duplicate, other]), 6)
    assert merged.measurements.tolist() == expected.measurements.tolist()
    assert merged.rows[["first", "count"]].tolist() == expected.rows[["first", "count"]].tolist()
