"""The queue of unsent batches: in memory while the transport keeps up, otherwise on disk."""

import fcntl
import logging
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.batch import (
    Batch,
    DamagedBatchError,
    join_batches,
    pack_batch,
    split_batches,
    unpack_batch,
)
from probetrack_sniffer.state import read_json, write_json

# Batches that wait longer than this are written to disk.
MAX_WAIT_IN_MEMORY_S = 1.0
MAX_SEGMENT_BYTES = 2**20
# The limit that applies when the disk is full or read-only.
MAX_MEMORY_BYTES = 8 * 2**20
_BATCH_OVERHEAD_BYTES = 500
_MAX_SEND_BATCHES, _MAX_SEND_BYTES = 500, 2**18

log = logging.getLogger(__name__)


class Spool:
    """A FIFO queue for one producer thread and one consumer thread.

    Delivery is at least once: a batch can repeat after a restart or a slow send. The server
    discards duplicates by sequence number.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock_file = (directory / "lock").open("w")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock_file.close()
            raise SnifferError(f"this sniffer is already running: {directory} is in use") from None
        self._directory, self._max_bytes = directory, max_bytes
        self._condition = threading.Condition()
        self._segment_sizes = {
            path: path.stat().st_size for path in sorted(directory.glob("*.spool"))
        }
        self._next_segment_number = (
            int(max(self._segment_sizes).stem) + 1 if self._segment_sizes else 0
        )
        # Never a file of an earlier run, whose last write may be torn.
        self._active_segment: Path | None = None
        # The unsent batches of the oldest segment, once it is loaded.
        self._loaded_batches: deque[Batch] = deque()
        self._memory_batches: deque[Batch] = deque()
        self._memory_bytes, self._waiting_since = 0, 0.0
        self._has_disk_error = False
        self.drop_counts = Counter[str](read_json(directory / "dropped.json") or {})

    @property
    def disk_bytes(self) -> int:
        with self._condition:
            return sum(self._segment_sizes.values())

    def put_batch(self, batch: Batch, *, is_transport_down: bool = False) -> None:
        with self._condition:
            if not self._memory_batches:
                self._waiting_since = time.monotonic()
            self._memory_batches.append(batch)
            self._memory_bytes += _estimate_memory_bytes(batch)
            if is_transport_down or time.monotonic() - self._waiting_since > MAX_WAIT_IN_MEMORY_S:
                self._spill_to_disk()
            self._condition.notify()

    def peek_batches(self, timeout_s: float) -> list[Batch]:
        """Return the oldest batches, up to the limits of one send. Wait `timeout_s` if empty."""
        with self._condition:
            while self._segment_sizes and not self._loaded_batches:
                self._loaded_batches = deque(self._read_oldest_segment())
                if not self._loaded_batches:
                    self._delete_oldest_segment()
            self._condition.wait_for(
                lambda: self._loaded_batches or self._memory_batches, timeout_s
            )
            # The batches were spilled to disk during the wait.
            if self._segment_sizes and not self._loaded_batches:
                return []
            batches, total_bytes = [], 0
            for batch in islice(self._loaded_batches or self._memory_batches, _MAX_SEND_BATCHES):
                if total_bytes < _MAX_SEND_BYTES:
                    batches.append(batch)
                    total_bytes += len(batch.records)
            return batches

    def remove_batches(self, sent_batches: list[Batch]) -> None:
        with self._condition:
            for batch in sent_batches:
                if self._loaded_batches and self._loaded_batches[0] is batch:
                    self._loaded_batches.popleft()
                    if not self._loaded_batches:
                        self._delete_oldest_segment()
                elif self._memory_batches and self._memory_batches[0] is batch:
                    self._memory_bytes -= _estimate_memory_bytes(self._memory_batches.popleft())
                    self._waiting_since = time.monotonic()

    def record_dropped(self, cause: str, count: int) -> None:
        with self._condition, suppress(OSError):
            self.drop_counts[cause] += count
            write_json(self._directory / "dropped.json", self.drop_counts)

    def close(self) -> None:
        with self._condition:
            self._spill_to_disk()
            self._lock_file.close()

    def _spill_to_disk(self) -> None:
        """Move the in-memory batches to disk, and discard heartbeats."""
        self._memory_batches = deque(batch for batch in self._memory_batches if batch.records)
        try:
            while self._memory_batches:
                self._append_to_segment(join_batches([pack_batch(self._memory_batches[0])]))
                self._memory_batches.popleft()
            self._has_disk_error = False
        except OSError as error:
            if not self._has_disk_error:
                log.warning("cannot write the spool in %s: %s", self._directory, error.strerror)
            self._has_disk_error, self._active_segment = True, None
        self._memory_bytes = sum(map(_estimate_memory_bytes, self._memory_batches))
        while self._memory_bytes > MAX_MEMORY_BYTES:
            self._memory_bytes -= _estimate_memory_bytes(self._memory_batches[0])
            self.drop_counts["dropped_spool_full"] += self._memory_batches.popleft().reading_count

    def _append_to_segment(self, data: bytes) -> None:
        while self._segment_sizes and self.disk_bytes + len(data) > self._max_bytes:
            dropped_count = sum(
                batch.reading_count for batch in self._loaded_batches or self._read_oldest_segment()
            )
            self._delete_oldest_segment()
            self.record_dropped("dropped_spool_full", dropped_count)
        path = self._active_segment
        if path is None or self._segment_sizes[path] >= min(
            MAX_SEGMENT_BYTES, self._max_bytes // 8
        ):
            path = self._directory / f"{self._next_segment_number:012}.spool"
        # No fsync: the kernel coalesces these appends into about one write per 30 s.
        with path.open("ab" if path in self._segment_sizes else "wb") as file:
            file.write(data)
        if path not in self._segment_sizes:
            self._next_segment_number += 1
        self._active_segment, self._segment_sizes[path] = (
            path,
            self._segment_sizes.get(path, 0) + len(data),
        )

    def _read_oldest_segment(self) -> list[Batch]:
        path, batches = next(iter(self._segment_sizes)), []
        if path == self._active_segment:
            self._active_segment = None
        try:
            for packed in split_batches(path.read_bytes()):
                try:
                    batches.append(unpack_batch(packed))
                except DamagedBatchError:
                    self.drop_counts["damaged_in_spool"] += 1
        except OSError:
            self.drop_counts["damaged_in_spool"] += 1
        return batches

    def _delete_oldest_segment(self) -> None:
        path = next(iter(self._segment_sizes))
        del self._segment_sizes[path]
        self._loaded_batches.clear()
        with suppress(OSError):
            path.unlink()


def _estimate_memory_bytes(batch: Batch) -> int:
    return len(batch.records) + _BATCH_OVERHEAD_BYTES
