"""A site's live feed: a stream of snapshots and updates, from its worker to every API process.

Unlike pub/sub it can be read from an offset, so no reader misses an update or races a snapshot.
"""

import io
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import polars as pl
import redis.exceptions

from probetrack.common.tabular import POSITION_SCHEMA
from probetrack.connections import Redis
from probetrack.stream.entries import read_entries_after
from probetrack.stream.keys import get_feed_key

NO_POSITIONS = pl.DataFrame(schema=POSITION_SCHEMA)
# Redis deletes a feed this long after its last snapshot, also if it was off in between.
FEED_TTL_S = 300
_READ_COUNT = 50
# LivePositionCache merges its pending updates when they exceed its table by this many rows.
_MAX_EXCESS_ROWS = 20_000
_TABLE_OVERHEAD_ROWS = 100


class FeedMessage(NamedTuple):
    is_snapshot: bool
    positions: pl.DataFrame
    removed_visits: list[str]  # the visits that ended or entered a private zone
    events: pl.DataFrame | None = None  # `visit` is null in those that concern no single device


def publish_message(
    client: Redis, site_id: str, epoch: int, message: FeedMessage, *, erase_history: bool = False
) -> None:
    """With `erase_history`, a snapshot deletes all earlier entries at once."""
    fields = {
        "snapshot": int(message.is_snapshot),
        "positions": _serialize_table(message.positions),
        "gone": " ".join(message.removed_visits),
    }
    if message.events is not None:
        fields["events"] = _serialize_table(message.events)
    try:
        # Ids start with the lease's epoch, so Redis itself refuses a worker that has been replaced.
        entry_id = client.xadd(get_feed_key(site_id), fields, id=f"{epoch}-*")
    except redis.exceptions.OutOfMemoryError:
        # Free the feed's memory. The next snapshot restores the readers' state.
        client.xtrim(get_feed_key(site_id), maxlen=0, approximate=False)
        return
    except redis.exceptions.ResponseError as error:
        if "equal or smaller" not in str(error):
            raise
        return
    if message.is_snapshot:
        client.expire(get_feed_key(site_id), FEED_TTL_S)
        # Earlier entries are trimmed at the next snapshot, since a reader may still need them.
        previous_id = client.set(f"{get_feed_key(site_id)}:snapshot", entry_id, get=True)
        # After the feed has expired its ids start again, below `previous`.
        oldest_id = (
            entry_id if erase_history else min(previous_id or b"0-0", entry_id, key=_parse_id)
        )
        client.xtrim(get_feed_key(site_id), minid=oldest_id, approximate=False)


def publish_events(client: Redis, site_id: str, epoch: int, events: pl.DataFrame) -> None:
    publish_message(client, site_id, epoch, FeedMessage(False, NO_POSITIONS, [], events))


def read_feed(
    client: Redis, site_id: str, offset: str, block_ms: int | None = None
) -> tuple[list[FeedMessage], str]:
    """Return some of the messages after `offset`, and the offset after them."""
    key = get_feed_key(site_id)
    entries = read_entries_after(client, {key: offset}, _READ_COUNT, block_ms).get(key, [])
    messages = [
        FeedMessage(
            entry.fields[b"snapshot"] == b"1",
            _parse_table(entry.fields[b"positions"]),
            entry.fields[b"gone"].decode().split(),
            _parse_table(entry.fields[b"events"]) if b"events" in entry.fields else None,
        )
        for entry in entries
    ]
    return messages, entries[-1].id if entries else offset


def has_entry(client: Redis, site_id: str, entry_id: str) -> bool:
    return bool(client.xrange(get_feed_key(site_id), entry_id, entry_id))


def _parse_id(entry_id: bytes) -> list[int]:
    return [int(part) for part in entry_id.split(b"-")]


def _serialize_table(table: pl.DataFrame) -> bytes:
    return table.write_ipc_stream(None).getvalue()


def _parse_table(data: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(io.BytesIO(data))


def merge_updates(updates: Sequence[FeedMessage]) -> FeedMessage:
    """Return one update with the same effect: positions first, then removals."""
    positions = pl.concat(update.positions for update in updates)
    row_counts = accumulate(len(update.positions) for update in updates)
    # By removed visit: how many rows of `positions` precede its last removal.
    removal_rows = {
        visit: row_count
        for update, row_count in zip(updates, row_counts, strict=True)
        for visit in update.removed_visits
    }
    if removal_rows:  # A visit that went into a private zone may have come back.
        rows = (
            positions.select("visit")
            .with_row_index()
            .filter(pl.col("visit").is_in(list(removal_rows)))
        )
        for visit, last_row in rows.group_by("visit").max().iter_rows():
            if last_row >= removal_rows[visit]:
                del removal_rows[visit]
    events = [update.events for update in updates if update.events is not None]
    return FeedMessage(
        False,
        positions,
        list(removal_rows),
        pl.concat(events, how="diagonal_relaxed") if events else None,
    )


class LivePositionCache:
    """The newest position of each open visit, updated from the feed's messages."""

    def __init__(self) -> None:
        self._table = NO_POSITIONS
        self._updates: list[FeedMessage] = []
        self.pending_row_count = 0

    def apply_message(self, message: FeedMessage) -> None:
        if message.is_snapshot:
            self._table, self._updates, self.pending_row_count = (
                message.positions.sort("visit"),
                [],
                0,
            )
            return
        self._updates.append(message._replace(events=None))
        self.pending_row_count += (
            len(message.positions) + len(message.removed_visits) + _TABLE_OVERHEAD_ROWS
        )
        if self.pending_row_count > len(self._table) + _MAX_EXCESS_ROWS:
            self.get_open_visits()

    def get_open_visits(self) -> pl.DataFrame:
        """Merge the pending updates, and return the positions sorted by visit."""
        if self._updates:
            merged_update = merge_updates(self._updates)
            table = pl.concat([self._table, merged_update.positions]).unique("visit", keep="last")
            self.apply_message(
                FeedMessage(
                    True, table.filter(~pl.col("visit").is_in(merged_update.removed_visits)), []
                )
            )
        return self._table
