"""Converts captured frames into batches of readings. It does no I/O and reads no clock."""

import math
import secrets
from collections import Counter

from probetrack_sniffer.capture.frames import parse_probe
from probetrack_sniffer.capture.radio_headers import RADIOTAP, MalformedFrameError
from probetrack_sniffer.protocol.batch import RECORD, Batch, pack_batch
from probetrack_sniffer.protocol.keys import DayKey, KeyLookup
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer, is_randomized

BATCH_INTERVAL_S = 0.1
# Rate limit per device: a download has thousands of data frames a second, which locate a device no
# better than ten.
MIN_DATA_FRAME_INTERVAL_S = 0.1

_NO_KEY = DayKey(0, 0, b"")


class Batcher:
    def __init__(self, key: bytes | KeyLookup, *, with_enrolled: bool = False) -> None:
        """`key` is a constant key, or a function that returns the key for a timestamp.

        With `with_enrolled`, the data frames of enrolled devices also produce readings.
        """
        self._get_key = key if callable(key) else lambda _: DayKey(-math.inf, math.inf, key)
        self._with_enrolled = with_enrolled
        self._pseudonyms = Pseudonymizer(b"")
        self._boot_id, self._sequence = secrets.randbits(63), 0
        self._records: list[bytes] = []
        self._last_data_times: dict[int, float] = {}
        self.key = _NO_KEY  # The key of the newest reading in the current batch.
        self.frame_count = 0
        self.skip_counts = Counter[str]()
        self.frequency_mhz: int | None = None  # Of the newest reading.

    @property
    def reading_count(self) -> int:
        return len(self._records)

    def add_frame(self, timestamp: float, frame: bytes, link_type: int = RADIOTAP) -> None:
        """Add the frame's reading to the current batch, if it has one."""
        self.frame_count += 1
        try:
            probe = parse_probe(frame, link_type, self._with_enrolled)
        except MalformedFrameError:
            self.skip_counts["broken_frames"] += 1
            return
        if probe is None:
            return
        if not self.key.start <= timestamp < self.key.end and not self._switch_key(timestamp):
            return
        address, rssi_dbm, self.frequency_mhz, sequence, fingerprint, is_data = probe
        device = self._pseudonyms.hash_address(address)
        if is_data and not self._accept_data_frame(device, timestamp):
            return
        self._records.append(
            RECORD.pack(
                timestamp,
                device,
                self._pseudonyms.hash_fingerprint(fingerprint),
                rssi_dbm or math.nan,
                self.frequency_mhz or 0,
                sequence,
                is_randomized(address) and not is_data,
            )
        )

    def _switch_key(self, timestamp: float) -> bool:
        """Switch to the key for `timestamp`. Return False, and count a drop, if there is none."""
        if (key := self._get_key(timestamp)) is None:
            self.skip_counts["dropped_no_key"] += 1
            return False
        self.key, self._pseudonyms = key, Pseudonymizer(key.key)
        return True

    def _accept_data_frame(self, device: int, timestamp: float) -> bool:
        """Return whether `device` is enrolled and within its rate limit, and record the frame."""
        if device not in self.key.enrolled:
            return False
        last_time = self._last_data_times.get(device, -math.inf)
        if abs(timestamp - last_time) < MIN_DATA_FRAME_INTERVAL_S:
            return False
        self._last_data_times[device] = timestamp
        return True

    def take_batch(self, until: float) -> Batch:
        """Remove and return the current batch. A batch with no readings is a heartbeat."""
        self._sequence += 1
        batch = Batch(self._boot_id, self._sequence, until, b"".join(self._records), {})
        self._records.clear()
        # Look the key up again for each batch, because the server may have revoked it.
        self.key = _NO_KEY
        self._last_data_times = {
            device: last_time
            for device, last_time in self._last_data_times.items()
            if until - last_time < 1
        }
        return batch

    def flush_batch(self, until: float) -> bytes:
        """Remove and pack the current batch, with the cumulative counters as its status."""
        status = {"frames": self.frame_count, **self.skip_counts}
        return pack_batch(self.take_batch(until)._replace(status=status))
