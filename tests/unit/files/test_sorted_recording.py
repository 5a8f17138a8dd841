import io

import numpy as np
import pytest

from probetrack.files import sorted_recording
from probetrack.files.recordings import Recording, read_chunks
from probetrack.files.sorted_recording import SortedRecording
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks


@pytest.mark.parametrize("order", ["time", "sniffer", "shuffled"])
def test_segments_contain_every_reading_and_respect_watermarks(monkeypatch, order):
    monkeypatch.setattr(sorted_recording, "BLOCK_READINGS", 37)
    monkeypatch.setattr(sorted_recording, "SEGMENT_READINGS", 100)
    readings = make_room_walks(5)
    sort_keys = (
        np.random.default_rng(5).random(len(readings)) if order == "shuffled" else readings[order]
    )
    chunks = np.array_split(readings[np.argsort(sort_keys, kind="stable")], 7)
    labels = {device: f"phone\n{device}" for device in range(1, 6)}

    segments = list(SortedRecording(((chunk, labels) for chunk in chunks), io.BytesIO()))

    output_rows = [row for segment in segments for row in segment.readings.tolist()]
    assert sorted(output_rows) == sorted(readings.tolist())
    assert len(segments) > 10
    for index, segment in enumerate(segments[:-1]):
        assert segment.watermark == min(
            later.readings["time"].min() for later in segments[index + 1 :]
        )
        assert segment.readings["time"].max() < segment.watermark
        assert segment.labels == {device: labels[device] for device in segment.readings["device"]}
    assert segments[-1].watermark == np.inf


def test_recording_digest_is_stable_across_releases(tmp_path):
    rows = "".join(
        f"{START_TIME_S + i * 7 % 9_999},s{i % 6},phone{i % 5},-50\n" for i in range(530_000)
    )
    (path := tmp_path / "in.csv").write_text("time,sniffer,device,rssi\n" + rows)

    recording = SortedRecording(read_chunks([path], ROOM, Recording()), io.BytesIO())

    assert recording.digest == "2e4d91056b2b4f4bb11cfe08a567fd1f"  # as in release 0.1.0
