"""The pcap and pcapng reader, on valid, truncated and corrupt files."""

import io
import random
from collections import Counter

import pytest

from probetrack_sniffer.capture.capture_file import CaptureReader
from probetrack_sniffer.errors import SnifferError
from tests.support.sample_captures import CAPTURE_FILES, SAMPLE_FRAMES


def read_frames(data):
    warnings = []
    reader = CaptureReader(io.BufferedReader(io.BytesIO(data)), "the file", warnings.append)
    return [(timestamp, frame) for timestamp, _, frame in reader.read_frames()], warnings


@pytest.mark.parametrize("file_format", CAPTURE_FILES)
def test_every_file_format_gives_the_same_frames(file_format):
    assert read_frames(CAPTURE_FILES[file_format]) == (SAMPLE_FRAMES, [])


@pytest.mark.parametrize("file_format", ["pcap", "pcapng", "gzip"])
def test_a_truncated_file_gives_its_complete_frames_and_a_warning(file_format):
    frames, [warning] = read_frames(CAPTURE_FILES[file_format][:-18])

    assert len(frames) >= 6
    assert frames == SAMPLE_FRAMES[: len(frames)] != SAMPLE_FRAMES
    assert warning == f"the file: the capture is cut short after {len(frames)} whole frames"


def test_a_corrupt_file_raises_only_sniffer_error():
    rng, outcomes = random.Random(5), Counter()
    for _ in range(8_000):
        data = bytearray(rng.choice(list(CAPTURE_FILES.values())))
        for _ in range(rng.randrange(4)):
            data[rng.randrange(rng.choice([120, len(data)]))] = rng.randrange(256)
        try:
            outcomes[bool(read_frames(data[: rng.choice([None, rng.randrange(300)])])[1])] += 1
        except SnifferError:
            outcomes["refused"] += 1
    assert min(outcomes[True], outcomes[False], outcomes["refused"]) > 500
