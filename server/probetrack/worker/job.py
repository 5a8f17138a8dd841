"""The interface between the job scheduler and a background job."""

from collections.abc import Callable
from typing import NamedTuple

from probetrack.connections import Backend
from probetrack.store.sites import StoredSite


class Job(NamedTuple):
    """A periodic task, with a thread of its own that calls `run` for each leased site.

    While a lease is transferred two workers may run it at once, and the process may be stopped at
    any point. So `run` must lock what it changes and work in transactions.
    """

    pause_s: float  # from the end of one call to the next call for the same site
    run: Callable[[Backend, StoredSite], None]
