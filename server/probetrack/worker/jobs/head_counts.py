"""Refit the occupancy models: a head count may be stored before the roll-ups of its window."""

from probetrack.application.head_counts import refit_occupancy_models
from probetrack.connections import Backend
from probetrack.store.sites import StoredSite
from probetrack.worker.job import Job


def _refit_models(backend: Backend, site: StoredSite) -> None:
    with backend.database.begin() as connection:
        refit_occupancy_models(connection, site)


JOB = Job(pause_s=60, run=_refit_models)
