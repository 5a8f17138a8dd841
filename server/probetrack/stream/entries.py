"""Reading stream entries by offset."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import redis.exceptions

from probetrack.connections import Redis
from probetrack.stream.keys import get_readings_key

START_OFFSET = "0-0"


class Entry(NamedTuple):
    id: str
    fields: dict[bytes, bytes]
    max_arrival: float = math.inf

    @property
    def arrival(self) -> float:
        """When it was added, by Redis's clock."""
        return min(int(self.id.partition("-")[0]) / 1000, self.max_arrival)


# Entries by stream key.
Entries = dict[str, list[Entry]]


def limit_arrivals(entries: Entries, max_arrival: float | None) -> Entries:
    """Cap each entry's arrival: ids never decrease, so they stay ahead after a clock step back."""
    if max_arrival is None:
        return entries
    return {
        key: [Entry(entry.id, entry.fields, max_arrival) for entry in stream]
        for key, stream in entries.items()
    }


def read_redis_time(client: Redis) -> float:
    seconds, microseconds = client.time()
    return float(seconds + microseconds / 1e6)


def read_entries_after(
    client: Redis, offsets: Mapping[str, str], count: int, block_ms: int | None = None
) -> Entries:
    """Return up to `count` entries of each stream, after its offset. All share one hash tag."""
    if not offsets:
        return {}
    try:
        reply = client.xread(dict(offsets), count=count, block=block_ms)
    except redis.exceptions.ResponseError as error:
        if "WRONGTYPE" not in str(error):
            raise
        # One sniffer's key is not a stream, which must not stop the others.
        streams = {key: offset for key, offset in offsets.items() if client.type(key) == b"stream"}
        return read_entries_after(client, streams, count)
    return {key.decode(): _parse_entries(items) for key, items in reply or []}


def read_entries_between(
    client: Redis, offsets: Mapping[str, str], ends: Mapping[str, str]
) -> Entries:
    """Return the entries after each stream's offset, up to and including its end."""
    pipeline = client.pipeline(transaction=False)
    for key, end in ends.items():
        pipeline.xrange(key, f"({offsets.get(key, START_OFFSET)}", end)
    return {
        key: _parse_entries(items)
        for key, items in zip(ends, pipeline.execute(), strict=True)
        if items
    }


def read_backlog_age_s(
    client: Redis, site_id: str, sniffers: list[str], offsets: Mapping[str, str]
) -> float:
    """Return the age of the oldest entry after the sniffers' `offsets`, or 0."""
    keys = [get_readings_key(site_id, sniffer) for sniffer in sniffers]
    unread_entries = read_entries_after(
        client, {key: offsets.get(key, START_OFFSET) for key in keys}, count=1
    )
    now = read_redis_time(client)
    return max([0.0, *(now - entries[0].arrival for entries in unread_entries.values())])


def read_latest_arrivals(client: Redis, site_id: str, sniffer_ids: list[str]) -> dict[str, float]:
    """Return the arrival of the newest entry of each sniffer that has one, read or not."""
    pipeline = client.pipeline(transaction=False)
    for sniffer_id in sniffer_ids:
        pipeline.xrevrange(get_readings_key(site_id, sniffer_id), count=1)
    replies = zip(sniffer_ids, pipeline.execute(raise_on_error=False), strict=True)
    return {
        sniffer_id: _parse_entries(reply)[0].arrival
        for sniffer_id, reply in replies
        if reply and isinstance(reply, list)
    }


def trim_streams(client: Redis, offsets: Mapping[str, str]) -> None:
    """Delete each stream's entries up to and including its offset."""
    pipeline = client.pipeline(transaction=False)
    for key, offset in offsets.items():
        milliseconds, _, sequence = offset.partition("-")
        pipeline.xtrim(key, minid=f"{milliseconds}-{int(sequence) + 1}", approximate=False)
    pipeline.execute(raise_on_error=False)


def _parse_entries(items: list[tuple[bytes, dict[bytes, bytes]]]) -> list[Entry]:
    return [Entry(entry_id.decode(), fields) for entry_id, fields in items]
