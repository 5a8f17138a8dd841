"""One site's live feed, as an API process follows it."""

import threading
import time
from itertools import groupby
from typing import Any

import polars as pl
from cachetools import TTLCache

from probetrack.analytics.metrics.live_summary import build_live_summary
from probetrack.api.live.frames import Frame, FrameBuffer, get_reference_time
from probetrack.application.current_occupancy import find_suppressed_areas
from probetrack.connections import Backend
from probetrack.store.sites import load_site
from probetrack.store.zone_erasures import list_unstarted_erasures
from probetrack.stream.entries import START_OFFSET
from probetrack.stream.feed import (
    NO_POSITIONS,
    FeedMessage,
    LivePositionCache,
    has_entry,
    merge_updates,
    read_feed,
)

# For how long one snapshot or one summary is shared by all clients.
CACHE_TTL_S = 1.0
# A worker publishes every 10 s, so after this long with no message its feed may have expired.
FEED_TIMEOUT_S = 30.0


class Channel:
    """The open visits and recent frames of a site. Its methods block, and are thread-safe."""

    def __init__(self, backend: Backend, site_id: str) -> None:
        self._redis, self._database, self._site_id = backend.redis, backend.database, site_id
        self._lock = threading.RLock()
        self._live_positions = LivePositionCache()
        self._offset = START_OFFSET
        self._snapshot_cache: TTLCache[str, Frame] = TTLCache(maxsize=1, ttl=CACHE_TTL_S)
        self._summary_cache: TTLCache[str, dict[str, Any]] = TTLCache(maxsize=1, ttl=CACHE_TTL_S)
        self.buffer = FrameBuffer()
        self.last_used_at = self._last_message_at = time.monotonic()

    def read_new_messages(self) -> None:
        with self._lock:
            self.last_used_at = time.monotonic()
            self.buffer = self.buffer.drop_old_frames()
            while True:
                messages, self._offset = read_feed(self._redis, self._site_id, self._offset)
                if not messages:
                    self._reset_if_feed_expired()
                    return
                self._last_message_at = time.monotonic()
                for is_snapshot, group in groupby(messages, lambda message: message.is_snapshot):
                    consecutive = list(group)
                    self._apply_message(
                        consecutive[-1] if is_snapshot else merge_updates(consecutive)
                    )

    def get_open_visits(self) -> pl.DataFrame:
        """Return the newest position of each open visit, without those that await erasure."""
        with self._lock:
            # Query before reading the feed: the worker replaces the feed before it starts erasing.
            with self._database.connect() as connection:
                site = load_site(connection, self._site_id)
                erasures = list_unstarted_erasures(connection, site.key)
            self.read_new_messages()
            for erasure in erasures:
                remaining = erasure.drop_candidates(
                    self._live_positions.get_open_visits(), site.plan
                )
                self._apply_message(FeedMessage(True, remaining, []))
            return self._live_positions.get_open_visits()

    def get_snapshot(self) -> tuple[Frame, int]:
        """Return the open visits as a frame, and the number of frames that it includes."""
        with self._lock:
            table = self.get_open_visits()
            # A frame contains the time, so even an unchanged one must expire.
            if (snapshot := self._snapshot_cache.get(self._site_id)) is None:
                snapshot = self._snapshot_cache[self._site_id] = Frame(FeedMessage(True, table, []))
            return snapshot, self.buffer.total_count

    def get_summary(self) -> dict[str, Any]:
        """Return the rounded totals that a viewer may see."""
        with self._lock:
            if (summary := self._summary_cache.get(self._site_id)) is None:
                summary = self._summary_cache[self._site_id] = self._build_summary()
            return summary

    def _build_summary(self) -> dict[str, Any]:
        table = self.get_open_visits()
        with self._database.connect() as connection:
            site = load_site(connection, self._site_id)
            suppressed_areas = find_suppressed_areas(connection, site)
        return build_live_summary(site.plan, table, get_reference_time(table), suppressed_areas)

    def _reset_if_feed_expired(self) -> None:
        has_timed_out = time.monotonic() - self._last_message_at > FEED_TIMEOUT_S
        if has_timed_out and not has_entry(self._redis, self._site_id, self._offset):
            self._offset = START_OFFSET
            self._apply_message(FeedMessage(True, NO_POSITIONS, []))

    def _apply_message(self, message: FeedMessage) -> None:
        if message.is_snapshot:
            # The worker repeats its snapshot every few seconds. Forward only one that differs.
            current = self._live_positions.get_open_visits()
            if current.equals(message.positions.sort("visit")):
                return
        self._live_positions.apply_message(message)
        self._snapshot_cache.clear()
        self.buffer = self.buffer.append_frame(Frame(message))
