"""A worker's background jobs, in a low-priority process so that they cannot delay positions."""

import logging
import os
import sys
import threading
import time
from contextlib import suppress

from psycopg.errors import ForeignKeyViolation
from sqlalchemy.exc import IntegrityError

from probetrack.common.errors import NotFoundError, ProbetrackError
from probetrack.common.logs import start_logging
from probetrack.config import Settings
from probetrack.connections import TRANSIENT_ERRORS, Backend, connect_backend
from probetrack.store.leases import SiteLease, load_worker_leases
from probetrack.store.sites import StoredSite, load_site
from probetrack.worker.job import Job
from probetrack.worker.jobs import (
    capacity,
    delivery,
    event_retention,
    head_counts,
    logins,
    orphan_streams,
    recomputation,
    refinement,
    retention,
    self_calibration,
    zone_erasure,
)

# By the name of the job's thread and log messages.
JOBS = {
    "capacity": capacity.JOB,
    "delivery": delivery.JOB,
    "event_retention": event_retention.JOB,
    "head_counts": head_counts.JOB,
    "logins": logins.JOB,
    "recomputation": recomputation.JOB,
    "refinement": refinement.JOB,
    "retention": retention.JOB,
    "self_calibration": self_calibration.JOB,
    "orphan_streams": orphan_streams.JOB,
    "zone_erasure": zone_erasure.JOB,
}
NICENESS = 5
LEASE_POLL_INTERVAL_S = 0.5
FAILURE_BACKOFF_S = 5.0

log = logging.getLogger("probetrack.scheduler")


class JobScheduler:
    def __init__(self, backend: Backend, worker_name: str) -> None:
        self._backend, self._worker_name = backend, worker_name
        # A lease includes the site's revisions, so a changed site is loaded again.
        self._sites: dict[SiteLease, StoredSite] = {}

    def run_jobs(self) -> None:
        """Start a thread for each job, then poll the worker's leases forever."""
        for name, job in JOBS.items():
            thread = threading.Thread(target=self._repeat_job, args=[name, job], daemon=True)
            thread.name = name
            thread.start()
        while True:
            with (
                suppress(*TRANSIENT_ERRORS, NotFoundError),
                self._backend.database.connect() as connection,
            ):
                self._sites = {
                    lease: self._sites.get(lease) or load_site(connection, lease.site_id)
                    for lease in load_worker_leases(connection, self._worker_name).values()
                }
            time.sleep(LEASE_POLL_INTERVAL_S)

    def _repeat_job(self, name: str, job: Job) -> None:
        next_run_times: dict[int, float] = {}
        while True:
            for lease in list(self._sites):
                site = self._sites.get(lease)
                if site is None or time.monotonic() < next_run_times.get(site.key, 0):
                    continue
                try:
                    job.run(self._backend, site)
                except (*TRANSIENT_ERRORS, NotFoundError):
                    time.sleep(LEASE_POLL_INTERVAL_S)
                    continue
                except Exception as error:
                    if not _is_site_deleted(error):
                        log.exception("the %s job failed for site %s", name, site.id)
                        time.sleep(FAILURE_BACKOFF_S)
                next_run_times[site.key] = time.monotonic() + job.pause_s
            time.sleep(min(job.pause_s, 1))


def _is_site_deleted(error: Exception) -> bool:
    """Return whether a write failed because its site was deleted while the job ran."""
    cause = error.orig if isinstance(error, IntegrityError) else None
    if not isinstance(cause, ForeignKeyViolation):
        return False
    return (cause.diag.constraint_name or "").endswith("_site_fkey")


if __name__ == "__main__":
    os.nice(NICENESS)
    start_logging()
    try:
        backend = connect_backend(Settings.from_environment(), "probetrack scheduler")
        JobScheduler(backend, worker_name=sys.argv[1]).run_jobs()
    except ProbetrackError as error:
        sys.exit(f"probetrack: {error}")
