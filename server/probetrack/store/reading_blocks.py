"""The reading archive: compressed blocks of readings, from which history is recomputed.

A block has readings of one run and one five-minute window. Its `sniffer` values are registry
indexes, so it stays valid when the plan changes.
"""

import json
from compression import zstd
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from uuid import uuid7

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.common.identifiers import Labels
from probetrack.common.records import READING, ReadingArray
from probetrack.site.plan import Site
from probetrack.store.copy import open_copy
from probetrack.store.partitions import BY_DAY_STORED
from probetrack.store.policy import PROFILE_RETENTION, declare_policy
from probetrack.store.schema import Timestamp, metadata
from probetrack.store.sites import StoredSite

# The order of the columns in `data`, which is part of the stored format.
_FIELD_NAMES = (
    "time",
    "device",
    "signature",
    "rssi",
    "frequency",
    "sequence",
    "randomized",
    "sniffer",
)
_COMPRESSION_LEVEL = 1
_FETCH_ROW_COUNT = 200

reading_blocks = sa.Table(
    "reading_blocks",
    metadata,
    sa.Column("stored", Timestamp, nullable=False),
    sa.Column("id", sa.Uuid, nullable=False),  # version 7, which sorts by creation time
    sa.Column("time", sa.BigInteger, nullable=False),  # the start of its window
    sa.Column("site", sa.Integer, nullable=False),
    sa.Column("run", sa.Text, nullable=False),
    sa.Column("devices", sa.LargeBinary, nullable=False),  # the distinct devices, as "<i8"
    sa.Column("data", sa.LargeBinary, nullable=False),
    sa.Index(None, "site", "time"),
    sa.Index(None, "stored", postgresql_using="brin"),
    postgresql_partition_by=BY_DAY_STORED,
    info=declare_policy(erase_by=["devices"], retention=[PROFILE_RETENTION], in_backup=True),
)


class UptimeInterval(NamedTuple):
    """A range of the live watermark, with the registry indexes of the sniffers that were online."""

    start: float
    end: float
    sniffers: list[int]


class ReadingBlock(NamedTuple):
    window: int
    run_id: str
    readings: ReadingArray
    labels: Labels
    is_late: bool  # the live run received the readings after its watermark had passed them
    uptime: list[UptimeInterval]


def keeps_readings(plan: Site) -> bool:
    """A reading reveals its device's position, so a site with a private zone keeps none."""
    return plan.privacy.keeps_tracks and not any(zone.private for zone in plan.zones)


def save_blocks(
    connection: sa.Connection, site_key: int, blocks: list[ReadingBlock], stored: float
) -> None:
    names = ["id", "stored", "time", "site", "run", "devices", "data"]
    with open_copy(connection, reading_blocks.name, names) as copy:
        copy.set_types(["uuid", "timestamptz", "int8", "int4", "text", "bytea", "bytea"])
        for block in blocks:
            key = datetime.fromtimestamp(stored, UTC), block.window, site_key, block.run_id
            copy.write_row((uuid7(), *key, *_encode_block(block).values()))


def match_retained_blocks(site: StoredSite) -> sa.ColumnElement[bool]:
    """Match the blocks that may be used. The retention and erasure jobs may be yet to run."""
    retention_s = site.plan.privacy.retention_s if keeps_readings(site.plan) else 0
    # The subtraction keeps the planner off the index on `stored`.
    is_retained = sa.func.now() - reading_blocks.c.stored < timedelta(seconds=retention_s)
    return (reading_blocks.c.site == site.key) & is_retained


def load_blocks(connection: sa.Connection, site: StoredSite, window: int) -> list[ReadingBlock]:
    """Return a window's blocks, in the order in which they were stored."""
    query = sa.select(*reading_blocks.c["time", "run", "data"]).order_by(reading_blocks.c.id)
    rows = connection.execute(query.where(match_retained_blocks(site)).filter_by(time=window))
    return [_decode_block(*row) for row in rows]


def erase_block_devices(connection: sa.Connection, site_key: int, devices: list[int]) -> None:
    """Rewrite each block that has a reading of `devices`, without those readings."""
    columns, erased = reading_blocks.c, np.array(devices, np.int64)
    query = sa.select(columns.time, columns.id, columns.devices).filter_by(site=site_key)
    query = query.where(columns.devices != b"").execution_options(yield_per=_FETCH_ROW_COUNT)
    keys = [
        {"site": site_key, "time": window, "id": block_id}
        for window, block_id, block_devices in connection.execute(query)
        if np.isin(np.frombuffer(block_devices, "<i8"), erased).any()
    ]
    for key in keys:
        selection = sa.select(*columns["time", "run", "data"]).filter_by(**key).with_for_update()
        for row in connection.execute(selection).all():
            block = _decode_block(*row)
            readings = block.readings.compress(~np.isin(block.readings["device"], erased))
            changes = _encode_block(block._replace(readings=readings))
            connection.execute(reading_blocks.update().filter_by(**key).values(changes))


def _encode_block(block: ReadingBlock) -> dict[str, bytes]:
    """`data` is a line of JSON, then each field as a column, which compresses better than rows."""
    devices = pl.Series(np.ascontiguousarray(block.readings["device"])).unique().to_numpy()
    labelled_devices = block.labels.keys() & devices.tolist() if block.labels else ()
    header = {
        "count": len(block.readings),
        "labels": [(device, block.labels[device]) for device in labelled_devices],
        "late": block.is_late,
        "uptime": block.uptime,
    }
    columns = (block.readings[name].tobytes() for name in _FIELD_NAMES)
    data = b"".join([json.dumps(header).encode(), b"\n", *columns])
    return {"devices": devices.tobytes(), "data": zstd.compress(data, _COMPRESSION_LEVEL)}


def _decode_block(window: int, run_id: str, data: bytes) -> ReadingBlock:
    data = zstd.decompress(data)
    offset = data.index(b"\n") + 1
    header: dict[str, Any] = json.loads(data[:offset])
    readings = np.zeros(header["count"], READING)
    for name in _FIELD_NAMES:
        readings[name] = np.frombuffer(data, READING[name], len(readings), offset)
        offset += len(readings) * READING[name].itemsize
    uptime = [UptimeInterval(*interval) for interval in header["uptime"]]
    return ReadingBlock(window, run_id, readings, dict(header["labels"]), header["late"], uptime)
