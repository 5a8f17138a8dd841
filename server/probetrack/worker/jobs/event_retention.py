"""Delete private events, and trim each destination's backlog of undelivered events."""

from probetrack.connections import Backend
from probetrack.store.destinations import trim_backlogs
from probetrack.store.events import delete_private_events
from probetrack.store.sites import StoredSite
from probetrack.worker.job import Job

PAUSE_S = 30


def trim_events(backend: Backend, site: StoredSite) -> None:
    with backend.database.begin() as connection:
        delete_private_events(connection, site)
    with backend.database.begin() as connection:
        trim_backlogs(connection, site.key)


JOB = Job(PAUSE_S, trim_events)
