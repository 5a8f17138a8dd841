"""The peak memory of commands does not grow with the size of their input."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

from probetrack.cli.commands.count import count_people
from probetrack.files import captures, sorted_recording
from probetrack.files.recordings import Recording, read_chunks
from probetrack.files.site_file import write_site
from tests.support.frame_builders import build_pcap, build_probe
from tests.support.processes import measure_peak_heap_mb, start_probetrack
from tests.support.rooms import ROOM, START_TIME_S


def write_capture(path, frame_count):
    """Write a new address every 0.5 s, with each group of 1,000 frames in reverse time order."""
    frame_indexes = np.arange(frame_count).reshape(-1, 1_000)[:, ::-1].ravel().tolist()
    path.write_bytes(
        build_pcap(
            [(START_TIME_S + i / 2, build_probe(b"\2" + i.to_bytes(5))) for i in frame_indexes]
        )
    )
    return path


def test_track_memory_is_bounded(tmp_path):
    write_site(site_path := tmp_path / "site.toml", ROOM)
    path, peaks_mb = tmp_path / "in.csv", []
    # Rows with no RSSI are read and sorted but not tracked, which is fast.
    rows = "".join(f"{START_TIME_S + i},s{i % 6},{i // 50:016x},\n" for i in range(100_000))
    for repeat_count in (15, 60):
        path.write_text(
            f"time,sniffer,device,rssi\n{START_TIME_S},s0,a,-50\n" + rows * repeat_count
        )
        with start_probetrack("track", site_path, path, "--out", tmp_path / "out.csv") as process:
            peaks_mb.append(measure_peak_heap_mb(process))

    # The additional readings alone are 137 MB. The first run may also have compiled kernels.
    assert peaks_mb[1] < min(peaks_mb[0] + 60, 450)


def test_count_memory_is_bounded_and_output_is_independent_of_chunk_size(tmp_path, monkeypatch):
    short_capture, long_capture = (
        write_capture(tmp_path / f"{frame_count}.pcap", frame_count)
        for frame_count in (10_000, 40_000)
    )
    count_people([long_capture], expected_path := tmp_path / "whole.csv")
    monkeypatch.setattr(captures, "CHUNK_READINGS", 700)
    monkeypatch.setattr(sorted_recording, "BLOCK_READINGS", 300)
    monkeypatch.setattr(sorted_recording, "SEGMENT_READINGS", 1_000)
    peaks_bytes = []
    for capture in (short_capture, long_capture):
        tracemalloc.start()
        count_people([capture], output_path := tmp_path / "out.csv")
        peaks_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert (
        peaks_bytes[1] - peaks_bytes[0] < 200_000
    )  # The additional readings alone are 960,000 bytes.
    assert len(pl.read_csv(output_path)) == 68
    assert output_path.read_text() == expected_path.read_text()


@pytest.mark.parametrize("file_name", ["s0.pcap", "in.csv"])
def test_progress_is_reported_within_one_file(tmp_path, file_name):
    write_capture(tmp_path / "s0.pcap", 5_000)
    (tmp_path / "in.csv").write_text("time,sniffer,device,rssi\n" + "1,s0,a,-50\n" * 500_000)
    read_sizes = []

    list(read_chunks([tmp_path / file_name], ROOM, Recording(), read_sizes.append))

    assert np.count_nonzero(read_sizes) >= 3
    assert sum(read_sizes) == captures.get_total_bytes([tmp_path / file_name])
