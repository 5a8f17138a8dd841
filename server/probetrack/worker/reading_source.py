"""The interface between a run and the streams that supply its readings."""

from typing import NamedTuple, Protocol

from probetrack.common.records import Ints, ReadingArray
from probetrack.stream.entries import Entries


class WatermarkUpdate(NamedTuple):
    """How far a step advances. It depends on the wall clock, so it is journalled."""

    watermark: float
    offline_sniffers: list[str]  # their missed detections are not evidence about a device


class ReadingSource[State](Protocol):
    state: State  # saved in the run's checkpoint and in its status

    def list_stream_keys(self) -> list[str]: ...

    def get_read_count(self) -> int:
        """Return the maximum number of entries of each stream in one step."""

    def decode_entries(self, entries: Entries) -> ReadingArray:
        """Return the readings. The same `state` and `entries` must give the same result."""

    def compute_watermark(self, now: float, backlogged_keys: set[str]) -> WatermarkUpdate:
        """Return the update for the decoded entries. `backlogged_keys` have unread entries."""

    def count_readings(self, readings: ReadingArray, reading_statuses: Ints) -> None:
        """Add each reading's ReadingStatus to the counters in `state`."""
