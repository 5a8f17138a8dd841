"""External merge sort of a recording by time, in bounded memory.

Each input chunk is sorted and spilled to a temporary file in blocks. Blocks are read back in the
order of their first timestamps and grouped into segments. Readings at or after the next segment's
first timestamp are carried over to it.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from probetrack.common.identifiers import Labels
from probetrack.common.records import READING, ReadingArray

# Small, because up to one block is carried over for each chunk that overlaps another in time.
BLOCK_READINGS = 1_000
SEGMENT_READINGS = 100_000
# Do not change: the digest depends on it, and servers identify replays by that digest.
_HASH_BATCH_READINGS = 20_000


class RecordingSegment(NamedTuple):
    """The readings from the previous segment's watermark to this one's, not sorted internally."""

    readings: ReadingArray
    watermark: float  # exclusive upper bound of the times so far; infinite in the last segment
    labels: Labels


class _Block(NamedTuple):
    start_time: float
    file_offset: int
    reading_count: int


class SortedRecording:
    def __init__(self, chunks: Iterable[tuple[ReadingArray, Labels]], spill_file: BinaryIO) -> None:
        self._spill_file = spill_file
        hasher = hashlib.sha256()
        blocks = []
        for readings, labels in chunks:
            sorted_readings = readings.take(np.argsort(readings["time"], kind="stable"))
            for start in range(0, len(sorted_readings), BLOCK_READINGS):
                block_readings = sorted_readings[start : start + BLOCK_READINGS]
                blocks.append(self._spill_block(block_readings, labels))
            for start in range(0, len(sorted_readings), _HASH_BATCH_READINGS):
                hashed_readings = sorted_readings[start : start + _HASH_BATCH_READINGS]
                for field_name in ("time", "device", "sniffer", "rssi"):
                    hasher.update(hashed_readings[field_name].tobytes())
        # Identifies the recording by its readings, independently of the file's format.
        self.digest = hasher.hexdigest()[:32]
        self.reading_count = _count_readings(blocks)
        self._segment_blocks: list[list[_Block]] = [[]]
        for block in sorted(blocks):
            if _count_readings(self._segment_blocks[-1]) >= SEGMENT_READINGS:
                self._segment_blocks.append([])
            self._segment_blocks[-1].append(block)

    def __len__(self) -> int:
        """Return the number of segments."""
        return len(self._segment_blocks)

    def __iter__(self) -> Iterator[RecordingSegment]:
        return self.iterate_segments(-math.inf)

    def iterate_segments(self, start_time: float) -> Iterator[RecordingSegment]:
        """Yield the readings at or after `start_time`. Only the last segment can be empty."""
        watermarks = [*(blocks[0].start_time for blocks in self._segment_blocks[1:]), math.inf]
        carried_readings, labels = np.zeros(0, READING), Labels()
        for blocks, watermark in zip(self._segment_blocks, watermarks, strict=True):
            buffer = bytearray(carried_readings.tobytes())
            for block in blocks:
                self._spill_file.seek(block.file_offset)
                buffer += self._spill_file.read(block.reading_count * READING.itemsize)
                devices, names = json.loads(self._spill_file.readline())
                labels.update(zip(devices, names, strict=True))
            readings = np.frombuffer(buffer, READING)
            times = readings["time"]
            carried_readings = readings.compress(times >= watermark)
            segment_readings = readings.compress((start_time <= times) & (times < watermark))
            if len(segment_readings) or watermark == math.inf:
                yield RecordingSegment(
                    segment_readings, watermark, _select_labels(segment_readings, labels)
                )
            labels = _select_labels(carried_readings, labels)

    def _spill_block(self, readings: ReadingArray, labels: Labels) -> _Block:
        """Append the raw records, then one JSON line of [device ids, device names]."""
        block = _Block(float(readings["time"][0]), self._spill_file.tell(), len(readings))
        block_labels = _select_labels(readings, labels)
        labels_json = json.dumps([list(block_labels), list(block_labels.values())])
        self._spill_file.writelines([readings.tobytes(), labels_json.encode(), b"\n"])
        return block


def _count_readings(blocks: Iterable[_Block]) -> int:
    return sum(block.reading_count for block in blocks)


def _select_labels(readings: ReadingArray, labels: Labels) -> Labels:
    labelled_devices = labels.keys() & np.unique(readings["device"]).tolist() if labels else ()
    return {device: labels[device] for device in labelled_devices}
