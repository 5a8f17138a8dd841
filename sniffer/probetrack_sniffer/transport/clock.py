"""The server's time, estimated as an offset from the monotonic clock, which cannot be set."""

import math
import secrets
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from probetrack_sniffer.protocol.batch import RECORD, Batch
from probetrack_sniffer.protocol.keys import DayKey
from probetrack_sniffer.state import read_json, write_json

_SAMPLE_COUNT = 3
_MIN_CORRECTION_S = 0.001
_SAVE_THRESHOLD_S = 0.05


class ClockOffset(NamedTuple):
    seconds: float
    is_measured: bool  # If False, `seconds` is estimated from the local wall clock.


def measure_offset(get_server_time: Callable[[], float]) -> tuple[float, float]:
    """Return the offset of server time from monotonic time, and its error bound, in seconds.

    Cristian's algorithm, on the sample with the shortest round trip:
    offset = server_time - (sent + received) / 2, and error = (received - sent) / 2.
    """
    samples = []
    for _ in range(_SAMPLE_COUNT):
        sent_at, server_time, received_at = time.monotonic(), get_server_time(), time.monotonic()
        samples.append(((received_at - sent_at) / 2, server_time - (sent_at + received_at) / 2))
    error_s, offset_s = min(samples)
    return offset_s, error_s


def compute_wall_clock_error_s(offset_s: float) -> float:
    """Return the local wall clock's time minus the server's, in seconds."""
    return time.time() - time.monotonic() - offset_s


class ServerClock:
    """Timestamps batches with the current offset, and corrects them when they are sent."""

    def __init__(self, path: Path) -> None:
        self._path, self._system_boot_id = path, _read_system_boot_id()
        # (monotonic time, offset) of each measurement that a spooled batch may still need.
        self._measurements: deque[tuple[float, float]] = deque(maxlen=10_000)
        self._saved_offset_s = 0.0
        saved_boot_id, monotonic_time, offset_s = read_json(path) or (None, 0, 0)
        if saved_boot_id == self._system_boot_id:
            self._measurements.append((monotonic_time, offset_s))
            self.offset, self._saved_offset_s = ClockOffset(offset_s, True), offset_s
        else:
            self.offset = ClockOffset(time.time() - time.monotonic(), False)

    def get_time(self) -> float:
        return time.monotonic() + self.offset.seconds

    def synchronize(self, get_server_time: Callable[[], float]) -> None:
        offset_s, error_s = measure_offset(get_server_time)
        # Keep the current offset if it is within this measurement's error bound.
        if not self.offset.is_measured or abs(offset_s - self.offset.seconds) > error_s:
            self.offset = ClockOffset(offset_s, True)
        self._measurements.append((time.monotonic(), self.offset.seconds))
        if abs(self.offset.seconds - self._saved_offset_s) > _SAVE_THRESHOLD_S:
            self._saved_offset_s = self.offset.seconds
            with suppress(OSError):  # The file is needed only after a restart during an outage.
                write_json(self._path, [self._system_boot_id, *self._measurements[-1]])

    def annotate_batch(self, batch: Batch, offset: ClockOffset, key: DayKey) -> Batch:
        """Record the system boot id and `offset` in the batch's status, for `correct_batch`.

        For an unmeasured offset, also record the validity interval of `key`.
        """
        key_interval = [] if offset.is_measured else [key.start, key.end]
        return batch._replace(
            status={"timed": [self._system_boot_id, offset.seconds, *key_interval]}
        )

    def correct_batch(self, batch: Batch) -> Batch:
        """Convert an annotated batch to server time, dropping readings whose time is unknown.

        Batches must be passed oldest first.
        """
        system_boot_id, applied_offset_s, *key_interval = batch.status["timed"]
        batch = batch._replace(status={})
        if system_boot_id != self._system_boot_id:
            return batch._replace(records=b"", until=0) if key_interval else batch
        correction_s = self._interpolate_offset(batch.until - applied_offset_s) - applied_offset_s
        if abs(correction_s) < _MIN_CORRECTION_S:
            return batch
        key_start, key_end = key_interval or (-math.inf, math.inf)
        # Drop readings that move outside their key's day: their pseudonyms would match no other
        # sniffer's, and would link two days.
        records = b"".join(
            RECORD.pack(timestamp + correction_s, *other_fields)
            for timestamp, *other_fields in RECORD.iter_unpack(batch.records)
            if key_start <= timestamp + correction_s < key_end
        )
        return batch._replace(until=batch.until + correction_s, records=records)

    def _interpolate_offset(self, monotonic_time: float) -> float:
        """Interpolate the offset linearly between measurements, which assumes constant drift.

        Outside their range, return the nearest one. Measurements no longer needed are discarded.
        """
        measurements = self._measurements
        while len(measurements) > 2 and measurements[2][0] < monotonic_time:
            measurements.popleft()
        previous_time, previous_offset_s = measurements[0]
        for next_time, next_offset_s in measurements:
            if previous_time < monotonic_time <= next_time:
                change_s = next_offset_s - previous_offset_s
                elapsed_s, interval_s = monotonic_time - previous_time, next_time - previous_time
                return previous_offset_s + change_s * elapsed_s / interval_s
            if next_time < monotonic_time:
                previous_time, previous_offset_s = next_time, next_offset_s
            else:
                break
        return previous_offset_s


def _read_system_boot_id() -> str:
    """Return an id of this system boot. Monotonic times are comparable only within a boot."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return secrets.token_hex(4)
