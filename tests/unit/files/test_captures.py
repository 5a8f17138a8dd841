"""Capture pseudonyms do not depend on the chunk size."""

from probetrack.files import captures
from tests.support.captures import read_captures
from tests.support.frame_builders import build_pcap, build_probe, make_address
from tests.support.rooms import START_TIME_S


def test_pseudonyms_depend_on_all_of_the_captures_and_not_on_chunks(tmp_path, monkeypatch):
    frames = [(START_TIME_S + i, build_probe(make_address(i % 3))) for i in range(9)]
    (path := tmp_path / "door.pcap").write_bytes(build_pcap(frames))
    devices = read_captures([path]).readings["device"].tolist()
    monkeypatch.setattr(captures, "CHUNK_READINGS", 2)

    assert read_captures([path]).readings["device"].tolist() == devices
    assert devices == devices[:3] * 3
    path.write_bytes(build_pcap([*frames[:-1], (START_TIME_S + 8, build_probe(make_address(7)))]))
    assert not set(read_captures([path]).readings["device"].tolist()) & set(devices)
