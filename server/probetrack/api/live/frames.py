"""The feed's messages as websocket frames, and the buffer of recent frames."""

import json
import time
from functools import cached_property
from typing import NamedTuple

import polars as pl

from probetrack.analytics.metrics.privacy_policy import VIEWER_POLICY
from probetrack.stream.feed import FeedMessage

# A client that lags by more than this is sent a snapshot instead of the frames that it missed.
MAX_BUFFERED_FRAMES = 50
MAX_BUFFERED_ROWS = 500_000
MAX_FRAME_AGE_S = 60.0
# The longest visit timeout. No live visit is older, so older positions come from a replay.
_MAX_LIVE_AGE_S = 7_200.0


def get_reference_time(positions: pl.DataFrame) -> float:
    """Return the time to measure ages from: the wall clock or, in a replay, the newest position."""
    now, newest = time.time(), positions["time"].max()
    return newest if isinstance(newest, float) and abs(now - newest) > _MAX_LIVE_AGE_S else now


class Frame:
    """A message that is serialised once for all clients."""

    def __init__(self, message: FeedMessage) -> None:
        self.message = message
        self.created_at = time.monotonic()

    @cached_property
    def full_json(self) -> str:
        return self._format_json(self.message.positions.write_json())

    @cached_property
    def compact_json(self) -> str:
        """The newest position of each visit, rounded, with one array for each column."""
        newest = self.message.positions.unique("visit", keep="last", maintain_order=True)
        rounded = newest.with_columns(pl.col("x", "y", "time").round(2))
        columns = rounded.select(pl.all().implode()).write_ndjson().rstrip()
        return self._format_json(f'{columns},"now":{get_reference_time(newest):.2f}')

    @cached_property
    def zone_events(self) -> list[dict[str, object]]:
        """The events that identify no device."""
        if (events := self.message.events) is None:
            return []
        return VIEWER_POLICY.filter_events(events).to_dicts()

    def _format_json(self, positions_json: str) -> str:
        is_snapshot, _, ended_visits, events = self.message
        frame_type = "snapshot" if is_snapshot else "update"
        events_member = "" if events is None else f',"events":{events.write_json()}'
        return (
            f'{{"type":"{frame_type}","positions":{positions_json},'
            f'"gone":{json.dumps(ended_visits)}{events_member}}}'
        )


class FrameBuffer(NamedTuple):
    """The most recent frames. It is immutable, so readers need no lock."""

    frames: tuple[Frame, ...] = ()
    total_count: int = 0  # includes the evicted frames

    def get_frames_after(self, sent_count: int) -> tuple[Frame, ...] | None:
        """Return the frames after the first `sent_count`, or None if any of them was evicted."""
        evicted_count = self.total_count - len(self.frames)
        return self.frames[sent_count - evicted_count :] if sent_count >= evicted_count else None

    def append_frame(self, frame: Frame) -> FrameBuffer:
        frames = (*self.frames, frame)[-MAX_BUFFERED_FRAMES:]
        while sum(len(older.message.positions) for older in frames[:-1]) > MAX_BUFFERED_ROWS:
            frames = frames[1:]
        return FrameBuffer(frames, self.total_count + 1)

    def drop_old_frames(self) -> FrameBuffer:
        cutoff = time.monotonic() - MAX_FRAME_AGE_S
        frames = tuple(frame for frame in self.frames if frame.created_at > cutoff)
        return FrameBuffer(frames, self.total_count)
