"""Erase the earlier positions of zones that have become private."""

import time

from probetrack.connections import Backend
from probetrack.store.sites import StoredSite, lock_site
from probetrack.store.zone_eraser import ZoneEraser
from probetrack.store.zone_erasures import list_zone_erasures
from probetrack.worker.job import Job

TIME_SLICE_S = 5.0  # for one site, before the job continues with the next


def erase_private_positions(backend: Backend, site: StoredSite) -> None:
    deadline = time.monotonic() + TIME_SLICE_S
    with backend.database.connect() as connection:
        # The erasure's plan must not change between these reads, as it does when it finishes.
        connection.execution_options(isolation_level="REPEATABLE READ")
        erasures = list_zone_erasures(connection, site.key)
        if not erasures or erasures[0].stored_before is None:
            return
        eraser = ZoneEraser(connection, site.key, erasures[0])
    while True:
        with backend.database.begin() as connection:
            # An exclusion takes this lock too, so the two cannot deadlock on the same rows.
            lock_site(connection, site.key)
            has_more = eraser.erase_batch(connection)
        if not has_more or time.monotonic() > deadline:
            return


JOB = Job(0.5, erase_private_positions)
