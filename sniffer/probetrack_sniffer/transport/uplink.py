"""The threads that communicate with the server: one sends the spool, one refreshes the keys."""

import logging
import math
import threading
import time
from typing import Any

from probetrack_sniffer.errors import SnifferError
from probetrack_sniffer.protocol.batch import pack_batch
from probetrack_sniffer.transport.clock import ServerClock
from probetrack_sniffer.transport.site_connection import SiteConnection
from probetrack_sniffer.transport.spool import Spool

CLOCK_SYNC_INTERVAL_S = 10.0
REFRESH_INTERVAL_S, URGENT_REFRESH_INTERVAL_S = 30.0, 2.0
# The retry delay starts short, so that a site's sniffers recover together from a brief outage.
MIN_RETRY_S, MAX_RETRY_S = 0.1, 2.0
_MAX_LOGGED_ERRORS = 10  # Per outage.

log = logging.getLogger(__name__)


class Uplink:
    def __init__(self, connection: SiteConnection, spool: Spool, clock: ServerClock) -> None:
        self._connection, self._spool, self._clock = connection, spool, clock
        self._stopping = threading.Event()
        self._last_sync_time = self._down_since = -math.inf
        self._logged_errors: set[str] = set()
        self._sender_thread = threading.Thread(target=self._run_send_loop, daemon=True)
        self._last_sent_status: dict[str, Any] = {}
        self.status: dict[str, Any] = {}  # A newly assigned dict is sent with the next batch.
        self.is_down = False

    def start(self) -> None:
        """Fetch the keys and the server's time before capture begins, and start the threads."""
        self._refresh_config()
        self._send_batches(timeout_s=0)
        self._sender_thread.start()
        threading.Thread(target=self._run_refresh_loop, daemon=True).start()

    def stop(self, timeout_s: float) -> None:
        """Send the remaining batches, for at most `timeout_s`."""
        self._stopping.set()
        self._sender_thread.join(timeout_s)

    def _run_send_loop(self) -> None:
        while True:
            is_stopping = self._stopping.is_set()
            if not self._send_batches(timeout_s=0.1) and is_stopping:
                return
            if self.is_down:
                outage_s = time.monotonic() - self._down_since
                self._stopping.wait(min(MIN_RETRY_S + outage_s / 30, MAX_RETRY_S))
            elif not self._spool.disk_bytes:
                self._stopping.wait(self._connection.transport.send_interval_s)

    def _send_batches(self, timeout_s: float) -> bool:
        """Return whether anything was sent."""
        transport, status = self._connection.transport, self.status
        try:
            if self.is_down or time.monotonic() - self._last_sync_time > CLOCK_SYNC_INTERVAL_S:
                self._clock.synchronize(transport.fetch_time)
                self._last_sync_time = time.monotonic()
            spooled_batches = self._spool.peek_batches(timeout_s)
            batches = [self._clock.correct_batch(batch) for batch in spooled_batches]
            if batches:
                if status is not self._last_sent_status:
                    batches[-1] = batches[-1]._replace(status=status)
                transport.send_batches([pack_batch(batch) for batch in batches])
                self._last_sent_status = status
        except SnifferError as error:
            if not self.is_down:
                self.is_down, self._down_since = True, time.monotonic()
            self._log_error_once(error)
            self._connection.switch_transport()
            return False
        self._spool.remove_batches(spooled_batches)
        spooled_count = sum(batch.reading_count for batch in spooled_batches)
        sent_count = sum(batch.reading_count for batch in batches)
        if dropped_count := spooled_count - sent_count:
            self._spool.record_dropped("dropped_no_time", dropped_count)
        if self.is_down and (batches or not self._spool.disk_bytes):
            log.info("sending again, through %s", transport.name)
            self.is_down = False
            self._logged_errors.clear()
        return bool(batches)

    def _run_refresh_loop(self) -> None:
        last_refresh_time = time.monotonic()
        while not self._stopping.wait(URGENT_REFRESH_INTERVAL_S):
            now = self._clock.get_time()
            if self._clock.offset.is_measured:
                self._connection.delete_expired_keys(now)
            is_urgent = self.is_down or self._connection.get_key(now) is None
            if is_urgent or time.monotonic() - last_refresh_time > REFRESH_INTERVAL_S:
                self._refresh_config()
                last_refresh_time = time.monotonic()

    def _refresh_config(self) -> None:
        try:
            self._connection.refresh_config()
        except SnifferError as error:
            self._log_error_once(error)

    def _log_error_once(self, error: SnifferError) -> None:
        """Log each distinct error once per outage: a line per retry would wear out an SD card."""
        if str(error) not in self._logged_errors and len(self._logged_errors) < _MAX_LOGGED_ERRORS:
            self._logged_errors.add(str(error))
            log.warning("%s", error)
