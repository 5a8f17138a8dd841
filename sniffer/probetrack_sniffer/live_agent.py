"""The agent's main loop: drains the frame sources, spools batches, and reports status."""

import math
import time
from collections.abc import Callable
from typing import Any

from probetrack_sniffer import __version__
from probetrack_sniffer.batcher import BATCH_INTERVAL_S, Batcher
from probetrack_sniffer.capture.channels import get_channel_number
from probetrack_sniffer.capture.frame_source import MAX_FRAMES_PER_DRAIN, FrameSource
from probetrack_sniffer.transport.clock import ServerClock, compute_wall_clock_error_s
from probetrack_sniffer.transport.site_connection import SiteConnection
from probetrack_sniffer.transport.spool import Spool
from probetrack_sniffer.transport.uplink import Uplink

POLL_INTERVAL_S = 0.01
# Empty batches advance the watermark. The interval is well below the site's 0.5 s timeout.
HEARTBEAT_INTERVAL_S = 0.2
STATUS_INTERVAL_S = 1.0
# Subtracted from the watermark, so that a clock correction cannot move a later reading before it.
_CLOCK_MARGIN_S = 0.01
_MAX_BATCH_READINGS = 5 * MAX_FRAMES_PER_DRAIN
_NO_KEY_PROBLEM = "it has no key for today; check its API link"


class LiveAgent:
    def __init__(
        self, connection: SiteConnection, spool: Spool, clock: ServerClock, with_enrolled: bool
    ) -> None:
        self._connection, self._spool, self._clock = connection, spool, clock
        self._batcher = Batcher(connection.get_key, with_enrolled=with_enrolled)
        self.uplink = Uplink(connection, spool, clock)
        self._last_status_time, self._last_status_frame_count = -math.inf, 0

    def run(self, sources: list[FrameSource], should_stop: Callable[[], bool]) -> None:
        batcher, offset, last_flush_time = self._batcher, self._clock.offset, -math.inf
        while True:
            is_stopping = should_stop()
            start_time, initial_frame_count = time.monotonic(), batcher.frame_count
            for source in sources:
                for monotonic_time, link_type, frame in source.drain_frames():
                    batcher.add_frame(monotonic_time + offset.seconds, frame, link_type)
            is_stopping |= any(source.has_ended for source in sources)
            if start_time - self._last_status_time >= STATUS_INTERVAL_S:
                self.uplink.status = self._build_status(sources, start_time)
            interval_s = BATCH_INTERVAL_S if batcher.reading_count else HEARTBEAT_INTERVAL_S
            is_due = start_time + POLL_INTERVAL_S - last_flush_time > interval_s
            if is_due or is_stopping or batcher.reading_count > _MAX_BATCH_READINGS:
                until = min(source.until for source in sources) + offset.seconds - _CLOCK_MARGIN_S
                key = batcher.key
                batch = self._clock.annotate_batch(batcher.take_batch(until), offset, key)
                self._spool.put_batch(batch, is_transport_down=self.uplink.is_down)
                offset, last_flush_time = self._clock.offset, start_time
            if is_stopping:
                return
            if batcher.frame_count - initial_frame_count < MAX_FRAMES_PER_DRAIN:
                time.sleep(POLL_INTERVAL_S)

    def _build_status(self, sources: list[FrameSource], now: float) -> dict[str, Any]:
        batcher, transport = self._batcher, self._connection.transport
        new_frame_count = batcher.frame_count - self._last_status_frame_count
        frames_per_s = new_frame_count / (now - self._last_status_time)
        self._last_status_time, self._last_status_frame_count = now, batcher.frame_count
        has_key = self._connection.get_key(self._clock.get_time()) is not None
        # The first source is on the site's channel. Only its problem makes the sniffer `deaf`;
        # those of the others are warnings.
        primary_source, *other_sources = sources
        warnings = [
            *(source.problem for source in other_sources),
            *(source.warning for source in sources),
        ]
        status = {
            "version": __version__,
            "link": transport.name,
            "frames": batcher.frame_count,
            "frames_per_s": round(frames_per_s, 1),
            "kernel_drops": sum(source.kernel_drops for source in sources),
            "spool_bytes": self._spool.disk_bytes,
            "channel": batcher.frequency_mhz and get_channel_number(batcher.frequency_mhz),
            "channel_varies": len(sources) > 1 or primary_source.is_hopping,
            "clock_offset_s": round(compute_wall_clock_error_s(self._clock.offset.seconds), 3),
            "delay_s": round(transport.delay_s + max(source.delay_s for source in sources), 1),
            "silent_s": max(round(now - primary_source.last_frame_time), 0),
            "problem": primary_source.problem if has_key else _NO_KEY_PROBLEM,
            "warning": next(filter(None, warnings), None),
            **batcher.skip_counts,
            **self._spool.drop_counts,
        }
        return {name: value for name, value in status.items() if value is not None}
