"""A worker process: leases its share of the sites, and steps them round-robin."""

import logging
import math
import os
import re
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from cachetools import TTLCache
from sqlalchemy.exc import IntegrityError

from probetrack.common.errors import NotFoundError, ProbetrackError
from probetrack.config import Settings
from probetrack.connections import TRANSIENT_ERRORS, Backend, connect_backend
from probetrack.runtime.processes import run_supervised
from probetrack.store import leases
from probetrack.store.migrate import migrate_database
from probetrack.store.partitions import ensure_partitions
from probetrack.store.runs import list_active_replays
from probetrack.stream.batches import MAX_AHEAD_S
from probetrack.stream.entries import read_redis_time
from probetrack.stream.keys import find_sniffer_streams
from probetrack.worker.site_worker import SiteWorker
from probetrack.worker.warm_up import compile_default_tracker

STEP_INTERVAL_S = 0.05
SYNC_INTERVAL_S = 0.25
DISCOVERY_INTERVAL_S = 2.0
RENEW_INTERVAL_S = 1.0
TRANSIENT_RETRY_DELAY_S = 1.0
FAULT_RETRY_DELAY_S = 10.0
# A failure is logged again only after it has not occurred for this long.
LOG_REPEAT_TIMEOUT_S = 60.0
_MAX_APPLICATION_NAME_LENGTH = 63  # Postgres truncates a longer one.

log = logging.getLogger(__name__)


def run_worker(settings: Settings, stop_event: threading.Event) -> None:
    name = f"probetrack {secrets.token_hex(4)} {os.getpid()}@{socket.gethostname()}"
    name = name[:_MAX_APPLICATION_NAME_LENGTH]
    backend = connect_backend(settings, name)
    migrate_database(backend.database, settings)
    compile_default_tracker()
    scheduler_command = [sys.executable, "-P", "-m", "probetrack.worker.scheduler", name]
    with run_supervised(scheduler_command, environment=settings.to_environment()):
        Worker(backend, name, stop_event).run_loop()


class Worker:
    def __init__(self, backend: Backend, name: str, stop_event: threading.Event) -> None:
        self._backend, self._name, self._stop_event = backend, name, stop_event
        self._commit_executor = ThreadPoolExecutor(2, "commit")
        self._sites: dict[int, SiteWorker] = {}
        self._retry_times: dict[int, float] = {}
        self._sniffer_streams: dict[str, set[str]] = {}
        self._next_sync_time = self._next_discovery_time = 0.0
        self._clock_offset_s = -math.inf
        self._recent_failures: TTLCache[str, None] = TTLCache(10_000, LOG_REPEAT_TIMEOUT_S)

    def run_loop(self) -> None:
        # On its own thread, so that the leases do not expire during a long step.
        renewal_thread = threading.Thread(target=self._renew_leases, name="leases", daemon=True)
        renewal_thread.start()
        while not self._stop_event.is_set():
            start_time = time.monotonic()
            try:
                has_backlog = self._step_sites()
            except TRANSIENT_ERRORS as error:
                self._log_failure("waiting for Redis or Postgres", error)
                self._stop_event.wait(TRANSIENT_RETRY_DELAY_S)
            except IntegrityError:  # A site was deleted just as its lease was being taken.
                continue
            else:
                remaining_s = start_time + STEP_INTERVAL_S - time.monotonic()
                self._stop_event.wait(0 if has_backlog else remaining_s)
        for key in list(self._sites):
            self._release_site(key)
        renewal_thread.join()
        with suppress(*TRANSIENT_ERRORS), self._backend.database.begin() as connection:
            leases.deregister_worker(connection, self._name)

    def _renew_leases(self) -> None:
        while not self._stop_event.is_set():
            with suppress(*TRANSIENT_ERRORS), self._backend.database.begin() as connection:
                leases.renew_worker(connection, self._name)
                leases.disconnect_expired_workers(connection)
            self._stop_event.wait(RENEW_INTERVAL_S)

    def _step_sites(self) -> bool:
        """Step each site once, and return whether any has unread entries."""
        if time.monotonic() >= self._next_sync_time:
            self._sync_sites()
            self._next_sync_time = time.monotonic() + SYNC_INTERVAL_S
        has_backlog, clock_offset_s = False, read_redis_time(self._backend.redis) - time.monotonic()
        if clock_offset_s < self._clock_offset_s - MAX_AHEAD_S:
            # The clock stepped back. Reload the sites, whose cached hashing keys may be destroyed.
            for key in list(self._sites):
                self._release_site(key)
        self._clock_offset_s = clock_offset_s
        for key, site in list(self._sites.items()):
            with self._isolate_failure(key, site.lease.site_id):
                has_backlog |= site.step_runs(time.monotonic() + clock_offset_s)
        return has_backlog

    def _sync_sites(self) -> None:
        """Load and release sites and replays to match the leases and the sites' revisions."""
        if time.monotonic() >= self._next_discovery_time:
            with self._backend.database.begin() as connection:
                ensure_partitions(connection, time.time())
            self._sniffer_streams = find_sniffer_streams(self._backend.redis)
            self._next_discovery_time = time.monotonic() + DISCOVERY_INTERVAL_S
        with self._backend.database.begin() as connection:
            site_leases = leases.rebalance_leases(connection, self._name)
            replays = list_active_replays(connection, list(site_leases))
        for key in [key for key, site in self._sites.items() if site.lease != site_leases.get(key)]:
            self._release_site(key)
        for key, lease in site_leases.items():
            if time.monotonic() < self._retry_times.get(key, 0):
                continue
            with self._isolate_failure(key, lease.site_id):
                if key not in self._sites:
                    self._sites[key] = SiteWorker(self._backend, lease, self._commit_executor)
                self._sites[key].sync_inputs(
                    {run_id for site_key, run_id in replays if site_key == key},
                    self._sniffer_streams.get(lease.site_id, set()),
                )

    def _release_site(self, key: int) -> None:
        with self._isolate_failure(key, self._sites[key].lease.site_id):
            self._sites[key].save_checkpoints()
            del self._sites[key]

    @contextmanager
    def _isolate_failure(self, key: int, site_id: str) -> Iterator[None]:
        """On an exception unload only this site, which later resumes from its last commit."""
        try:
            yield
        except Exception as error:
            if (site := self._sites.pop(key, None)) is not None:
                with suppress(Exception):
                    site.wait_for_commit()
            if isinstance(error, leases.LeaseLostError | NotFoundError):
                return
            is_transient = isinstance(error, TRANSIENT_ERRORS)
            delay_s = TRANSIENT_RETRY_DELAY_S if is_transient else FAULT_RETRY_DELAY_S
            self._retry_times[key] = time.monotonic() + delay_s
            is_unexpected = not is_transient and not isinstance(error, ProbetrackError)
            self._log_failure(f"site {site_id} paused", error, with_traceback=is_unexpected)

    def _log_failure(self, effect: str, error: Exception, *, with_traceback: bool = False) -> None:
        """Log a failure once, however often the retries repeat it."""
        cause = _get_first_line(error)
        key = f"{effect}: {re.sub(r'\d+', '', cause)}"  # File and block numbers vary.
        if key not in self._recent_failures:
            log.warning("%s: %s", effect, cause, exc_info=with_traceback)
        self._recent_failures[key] = None


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
