"""The capture reader and frame parser, on captures from real drivers and phones."""

import csv
from collections import Counter

import pytest

from probetrack_sniffer.capture.capture_file import CaptureReader


def test_every_shared_capture_matches_tshark(shared):
    expected_files = sorted((shared / "captures").glob("*.expected.csv"))
    assert len(expected_files) >= 11
    for expected_file in expected_files:
        [path] = expected_file.parent.glob(expected_file.name.replace("expected.csv", "pcap*"))
        senders = {}
        with path.open("rb") as file:
            actual_rows = [
                [
                    f"{timestamp:.6f}",
                    senders.setdefault(request.address, len(senders)),
                    request.rssi,
                    request.frequency,
                ]
                for timestamp, request in CaptureReader(file, path.name, pytest.fail).read_probes()
            ]
        expected_rows = list(csv.reader(expected_file.read_text().splitlines()))[1:]
        assert [
            ["" if value is None else str(value) for value in row] for row in actual_rows
        ] == expected_rows, path


def test_a_phone_mostly_keeps_one_signature(shared):
    most_common_fingerprints = {}
    for path in (shared / "phones").iterdir():
        with path.open("rb") as file:
            counts = Counter(
                request.fingerprint
                for _, request in CaptureReader(file, "", pytest.fail).read_probes()
            )
        [(most_common_fingerprints[path.name], count)] = counts.most_common(1)
        assert count > 0.8 * counts.total(), path
    assert (
        len(
            {
                fingerprint
                for name, fingerprint in most_common_fingerprints.items()
                if "iPhone11" in name
            }
        )
        == 1
    )
    assert len(set(most_common_fingerprints.values())) >= 6
