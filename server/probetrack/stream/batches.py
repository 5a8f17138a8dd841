"""Convert between sniffers' stream entries, packed or plain, and readings."""

from collections.abc import Iterable, Mapping

import numpy as np

from probetrack.common.identifiers import is_device_name
from probetrack.common.records import NO_SEQUENCE, READING, ReadingArray
from probetrack.common.timestamps import parse_timestamp
from probetrack.connections import Redis
from probetrack_sniffer.protocol.batch import BATCH_FIELD, DamagedBatchError

# A reading whose time is more than this after its arrival in Redis is invalid.
MAX_AHEAD_S = 5.0
# The batch format's RECORD as a numpy dtype.
PACKED_READING = np.dtype(
    [(name, READING[name]) for name in READING.names or () if name != "sniffer"]
)


def unpack_records(records: bytes) -> ReadingArray:
    """Return packed records as readings whose `sniffer` is still to be set."""
    packed = np.frombuffer(records, PACKED_READING)
    readings = np.zeros(len(packed), READING)
    for name in PACKED_READING.names or ():
        readings[name] = packed[name]
    return readings


def pack_records(readings: ReadingArray) -> bytes:
    return bytes(readings[list(PACKED_READING.names or ())].astype(PACKED_READING).tobytes())


def append_batches(client: Redis, batches: Iterable[tuple[str, bytes]]) -> None:
    """Append to one site's streams atomically: a resent batch after a gap would be rejected."""
    transaction = client.pipeline(transaction=True)
    for key, packed in batches:
        transaction.xadd(key, {BATCH_FIELD: packed})
    transaction.execute()


def parse_plain_entry(fields: Mapping[bytes, bytes]) -> tuple[float, str, float, int, int, bool]:
    """Return a plain entry's time, device, RSSI, frequency, sequence number and randomised flag."""
    try:
        device, rssi = fields[b"device"].decode().strip(), float(fields[b"rssi"])
        frequency = int(fields.get(b"frequency") or 0)
        sequence = int(fields.get(b"sequence") or NO_SEQUENCE)
        time = parse_timestamp(fields[b"time"].decode())
    except KeyError, ValueError:
        raise DamagedBatchError(
            "time, device or rssi is missing, or a field is malformed"
        ) from None
    if not is_device_name(device):
        raise DamagedBatchError("device is not a valid name or address")
    if not 0 <= frequency < 2**16:
        raise DamagedBatchError(f"frequency={frequency} is outside 0..65535")
    if not NO_SEQUENCE <= sequence < 4096:
        raise DamagedBatchError(f"sequence={sequence} is outside 0..4095")
    randomized = fields.get(b"randomized", b"").lower() in (b"1", b"true")
    return time, device, min(max(rssi, -1e6), 1e6), frequency, sequence, randomized
