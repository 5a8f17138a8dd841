"""Recompute the days that late readings, replays or `reprocess` have touched."""

from contextlib import suppress

from probetrack.common.errors import ConflictError
from probetrack.connections import Backend
from probetrack.store.sites import StoredSite
from probetrack.worker.job import Job
from probetrack.worker.recomputation.replacement import recompute_next_day


def _recompute_day(backend: Backend, site: StoredSite) -> None:
    # The rollback keeps the requests, and the next call reads the changed site and input.
    with suppress(ConflictError):
        recompute_next_day(backend, site)


JOB = Job(0.5, _recompute_day)
