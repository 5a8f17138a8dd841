"""A replay's input: numbered chunks of one recording, each with its own watermark."""

from collections import Counter

import numpy as np

from probetrack.common.records import READING, UNKNOWN_SNIFFER, Ints, ReadingArray
from probetrack.store.run_documents import ReplaySourceState
from probetrack.stream.chunks import CHUNK_FIELD, unpack_chunk
from probetrack.stream.entries import Entries
from probetrack.stream.keys import get_replay_key
from probetrack.track.validation import FILE_FUTURE_TOLERANCE_S, count_skipped_readings
from probetrack.worker.reading_source import WatermarkUpdate
from probetrack.worker.stage import RunContext


class ReplayReadingSource:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.state = ReplaySourceState(chunks=0, watermark=0.0, skipped={})

    def list_stream_keys(self) -> list[str]:
        return [get_replay_key(self._context.site.id, self._context.run_id)]

    def get_read_count(self) -> int:
        return 1

    def decode_entries(self, entries: Entries) -> ReadingArray:
        chunk_readings = [np.zeros(0, READING)]
        sniffer_ids = self._context.site.plan.sniffer_ids
        index_by_id = {sniffer_id: index for index, sniffer_id in enumerate(sniffer_ids)}
        for entry in (entry for stream in entries.values() for entry in stream):
            header, readings = unpack_chunk(entry.fields[CHUNK_FIELD])
            if header.index != self.state["chunks"]:  # A duplicate, or after one that Redis lost.
                continue
            self.state["chunks"], self.state["watermark"] = header.index + 1, header.watermark
            self._context.labels.update(header.labels)
            plan_indexes = [index_by_id.get(name, UNKNOWN_SNIFFER) for name in header.sniffers]
            # An index that is out of range selects the appended element.
            chunk_indexes = readings["sniffer"].clip(-1, len(plan_indexes))
            readings["sniffer"] = np.array([*plan_indexes, UNKNOWN_SNIFFER])[chunk_indexes]
            readings["time"][readings["time"] > entry.arrival + FILE_FUTURE_TOLERANCE_S] = np.nan
            chunk_readings.append(readings)
        return np.concatenate(chunk_readings)

    def compute_watermark(self, now: float, backlogged_keys: set[str]) -> WatermarkUpdate:
        watermark = self.state["watermark"]
        return WatermarkUpdate(np.inf if watermark is None else watermark, [])

    def count_readings(self, readings: ReadingArray, reading_statuses: Ints) -> None:
        new_counts = Counter(count_skipped_readings(reading_statuses))
        self.state["skipped"] = Counter(self.state["skipped"]) + new_counts
