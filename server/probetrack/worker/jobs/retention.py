"""Drop tracks, hashing keys and audit entries at the end of their retention period."""

import time
from contextlib import suppress

import redis.exceptions

from probetrack.connections import Backend
from probetrack.site.privacy import DAY_S, MAX_RETENTION_DAYS
from probetrack.store.erasure import delete_expired_rows
from probetrack.store.partitions import drop_partitions_started_before
from probetrack.store.sites import StoredSite
from probetrack.worker.job import Job

PAUSE_S = 60
# Rows are deleted this much early, so that none exceeds its retention between two runs.
MARGIN_S = 5 * PAUSE_S
AOF_REWRITE_INTERVAL_S = 3_600


def enforce_retention(backend: Backend, site: StoredSite, now: float) -> None:
    max_retention_s = MAX_RETENTION_DAYS * DAY_S
    with backend.database.begin() as connection:
        delete_expired_rows(connection, site.key, site.plan.privacy, now, MARGIN_S)
    with backend.database.begin() as connection:
        drop_partitions_started_before(connection, now + MARGIN_S - max_retention_s)
    # Trimmed readings stay in Redis's append-only file until it is rewritten.
    with suppress(redis.exceptions.ResponseError):  # A managed Redis may not allow it.
        is_due = backend.redis.set("probetrack:rewritten", 1, nx=True, ex=AOF_REWRITE_INTERVAL_S)
        if is_due:
            backend.redis.bgrewriteaof()


JOB = Job(PAUSE_S, lambda backend, site: enforce_retention(backend, site, time.time()))
