"""The server's conversion of capture files to readings."""

from pathlib import Path

import numpy as np
import pytest

from probetrack.common.errors import InputError
from probetrack.files.captures import is_capture
from probetrack.site.days import DaySchedule, get_key_day_bounds
from tests.support.captures import read_captures
from tests.support.frame_builders import build_pcap, build_probe, make_address
from tests.support.rooms import START_TIME_S
from tests.support.sample_captures import SAMPLE_FRAMES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            build_pcap(SAMPLE_FRAMES, link_type=1),
            "Ethernet frames, not 802.11; capture on a radio in monitor",
        ),
        (b"time,device\n", "not a pcap or pcapng capture"),
        (b"", "empty"),
        (build_pcap([])[:10], "header is cut short"),
    ],
    ids=["ethernet", "text", "empty", "no header"],
)
def test_an_unsupported_file_is_rejected_with_its_name_and_the_cause(tmp_path, data, message):
    (tmp_path / "door.pcap").write_bytes(data)
    with pytest.raises(InputError, match=f"door.pcap: .*{message}"):
        read_captures([tmp_path / "door.pcap"])


def test_capture_pseudonyms_are_independent_of_file_order_and_change_daily(tmp_path):
    day_boundary = get_key_day_bounds(START_TIME_S, DaySchedule("Asia/Tokyo"))[1]
    for name in ("a.pcap", "dump"):
        times = (day_boundary - 9_000, day_boundary - 1, day_boundary)
        (tmp_path / name).write_bytes(
            build_pcap([(timestamp, build_probe(make_address(1))) for timestamp in times])
        )
    paths = [tmp_path / "a.pcap", Path(f"b={tmp_path}/dump")]

    readings, names, _ = read_captures(paths, "Asia/Tokyo")

    assert (names, readings["sniffer"].tolist()) == (["a", "b"], [0, 0, 0, 1, 1, 1])
    today, tomorrow = readings["device"][[0, 2]]
    assert today != tomorrow
    assert readings["device"].tolist() == [today, today, tomorrow] * 2
    reversed_readings = read_captures(paths[::-1], "Asia/Tokyo").readings
    np.testing.assert_array_equal(reversed_readings["device"], readings["device"])
    assert is_capture(tmp_path / "dump")
