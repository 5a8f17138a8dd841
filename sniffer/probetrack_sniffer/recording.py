"""Sends a finished capture with its original timestamps, as fast as the server accepts it."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from probetrack_sniffer import __version__
from probetrack_sniffer.batcher import Batcher
from probetrack_sniffer.capture.capture_file import Frame
from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.batch import pack_batch
from probetrack_sniffer.protocol.keys import DayKey, make_daily_key_lookup
from probetrack_sniffer.transport.site_connection import SiteConnection

READINGS_PER_BATCH = 5_000
# In files merged from several channels, timestamps are out of order by up to about this much.
REORDER_WINDOW_S = 1.0
RETRY_TIMEOUT_S = 5.0

Result = TypeVar("Result")


def send_recording(frames: Iterable[Frame], connection: SiteConnection) -> int:
    """Return the number of readings sent."""
    connection.refresh_config()
    now = _call_with_retry(connection, lambda: connection.transport.fetch_time())
    current_key = connection.get_key(now)
    if current_key is None:
        raise SnifferError("the server returned no key for today")
    derive_key = make_daily_key_lookup(current_key.key, current_key.start)

    def get_key(timestamp: float) -> DayKey | None:
        return connection.get_key(timestamp) or derive_key(timestamp)

    batcher, sent_count, timestamp, max_timestamp = Batcher(get_key), 0, 0.0, 0.0

    def send_batch(until: float, **status: bool) -> int:
        batch = batcher.take_batch(until)
        counters = {"version": __version__, "frames": batcher.frame_count, **batcher.skip_counts}
        packed = pack_batch(batch._replace(status=counters | status))
        _call_with_retry(connection, lambda: connection.transport.send_batches([packed]))
        return batch.reading_count

    for timestamp, link_type, frame in frames:
        batcher.add_frame(timestamp, frame, link_type)
        max_timestamp = max(max_timestamp, timestamp)
        if batcher.reading_count >= READINGS_PER_BATCH:
            sent_count += send_batch(timestamp - REORDER_WINDOW_S)
    return sent_count + send_batch(min(max_timestamp, now) + REORDER_WINDOW_S, ended=True)


def _call_with_retry(connection: SiteConnection, action: Callable[[], Result]) -> Result:
    """Retry `action`, alternating transports, until it succeeds or RETRY_TIMEOUT_S passes."""
    deadline = time.monotonic() + RETRY_TIMEOUT_S
    while True:
        try:
            return action()
        except SnifferError:
            if time.monotonic() > deadline:
                raise
            connection.switch_transport()
            time.sleep(0.2)
