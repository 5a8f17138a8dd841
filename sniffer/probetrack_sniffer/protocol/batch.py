"""The packed batch that a sniffer writes to its stream. All numbers are little-endian.

Layout: HEADER, one RECORD per reading, the status (JSON, may be empty), and a CRC-32 of all
preceding bytes.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

BATCH_FIELD = b"batch"
MAGIC, VERSION = b"PTB", 1
# Magic, version, boot id, sequence number, until, number of readings.
HEADER = struct.Struct("<3sBQQdI")
# Time, device, signature, RSSI, frequency, 802.11 sequence number (-1 unknown), randomised.
RECORD = struct.Struct("<dqIfHh?")
CHECKSUM = struct.Struct("<I")
LENGTH_PREFIX = struct.Struct("<I")
MAX_READINGS = 65_536
MAX_STATUS_BYTES = 4_096


class DamagedBatchError(ValueError):
    """The bytes are not a valid packed batch."""


class Batch(NamedTuple):
    boot_id: int  # Random for each start of the agent.
    sequence: int  # Increments within a boot, so that the server can detect duplicates.
    until: float  # Watermark: no later batch has a reading before this time.
    records: bytes
    status: dict[str, Any]

    @property
    def reading_count(self) -> int:
        return len(self.records) // RECORD.size


def format_stream_key(site: str, sniffer: str) -> str:
    return f"probetrack:{{{site}}}:readings:{sniffer}"


def pack_batch(batch: Batch) -> bytes:
    header = HEADER.pack(
        MAGIC, VERSION, batch.boot_id, batch.sequence, batch.until, batch.reading_count
    )
    status_json = json.dumps(batch.status).encode() if batch.status else b""
    body = header + batch.records + status_json
    return body + CHECKSUM.pack(zlib.crc32(body))


def unpack_batch(data: bytes) -> Batch:
    """Validate and parse a packed batch, or raise DamagedBatchError."""
    body_end = len(data) - CHECKSUM.size
    if body_end < HEADER.size:
        raise DamagedBatchError(f"{len(data)} bytes are too few for a header and a checksum")
    (stored_checksum,) = CHECKSUM.unpack(data[body_end:])
    if zlib.crc32(memoryview(data)[:body_end]) != stored_checksum:
        raise DamagedBatchError(f"checksum={stored_checksum:#010x} does not match the contents")
    magic, version, boot_id, sequence, until, reading_count = HEADER.unpack_from(data)
    if (magic, version) != (MAGIC, VERSION):
        raise DamagedBatchError(f"unknown format: magic={magic!r}, version={version}")
    if reading_count > MAX_READINGS:
        raise DamagedBatchError(
            f"reading_count={reading_count:,} exceeds the limit of {MAX_READINGS:,} readings"
        )
    records_end = HEADER.size + reading_count * RECORD.size
    status_bytes = body_end - records_end
    if not 0 <= status_bytes <= MAX_STATUS_BYTES:
        raise DamagedBatchError(
            f"wrong length: status_bytes={status_bytes} is outside 0..{MAX_STATUS_BYTES}"
        )
    try:
        status = json.loads(data[records_end:body_end]) if status_bytes else {}
    except (ValueError, RecursionError):
        status = None
    if not isinstance(status, dict):
        raise DamagedBatchError("status is not a JSON object")
    return Batch(boot_id, sequence, until, data[HEADER.size : records_end], status)


def join_batches(packed_batches: Iterable[bytes]) -> bytes:
    """Concatenate packed batches, each with a length prefix, for the spool and the API."""
    return b"".join(LENGTH_PREFIX.pack(len(batch)) + batch for batch in packed_batches)


def split_batches(data: bytes) -> Iterator[bytes]:
    """Invert `join_batches`. A truncated batch is yielded, and fails in `unpack_batch`."""
    offset = 0
    while offset < len(data):
        start = offset + LENGTH_PREFIX.size
        offset = start + int.from_bytes(data[offset:start], "little")
        yield data[start:offset]
