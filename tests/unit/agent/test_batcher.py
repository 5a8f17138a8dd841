"""The conversion of frames to readings: key rotation and enrolled devices' data frames."""

import pytest

from probetrack_sniffer.batcher import Batcher
from probetrack_sniffer.protocol.batch import RECORD, unpack_batch
from probetrack_sniffer.protocol.keys import DayKey, make_daily_key_lookup
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer
from tests.support.frame_builders import (
    build_data_frame,
    build_probe,
    make_address,
)


def flush_records(batcher: Batcher):
    return list(RECORD.iter_unpack(unpack_batch(batcher.flush_batch(0)).records))


def test_pseudonyms_and_signatures_change_with_the_day():
    batcher = Batcher(make_daily_key_lookup(bytes(32), 4 * 3_600))
    for hour in (4, 27.999, 28):
        batcher.add_frame(hour * 3_600, build_probe(make_address(1)))

    day_start, day_end, next_day = (record[1:3] for record in flush_records(batcher))

    assert day_start == day_end
    assert not set(day_start) & set(next_day)


def test_with_no_key_frames_are_dropped_and_counted():
    batcher = Batcher(lambda _: None)
    batcher.add_frame(1.0, build_probe(make_address(1)))

    assert flush_records(batcher) == []
    assert batcher.skip_counts == {"dropped_no_key": 1}


@pytest.mark.parametrize(
    ("with_enrolled", "expected_times"), [(True, [0, 0.125, 0.25]), (False, [])]
)
def test_data_frames_count_only_from_enrolled_devices(with_enrolled, expected_times):
    device = Pseudonymizer(bytes(32)).hash_address(make_address(1))
    batcher = Batcher(lambda _: DayKey(0, 9, bytes(32), {device}), with_enrolled=with_enrolled)
    for step in range(10):
        batcher.add_frame(step / 32, build_data_frame(make_address(2)))
        batcher.add_frame(step / 32, build_data_frame(make_address(1), -20, direction=2))
        batcher.add_frame(step / 32, build_data_frame(make_address(1), -60))

    assert [record[:4] for record in flush_records(batcher)] == [
        (timestamp, device, 0, -60) for timestamp in expected_times
    ]
