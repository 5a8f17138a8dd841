"""Load a site's live run in the test process, with no worker."""

import time

from probetrack.store.leases import rebalance_leases
from probetrack.store.partitions import ensure_partitions
from probetrack.store.runs import LIVE
from probetrack.store.sites import load_site
from probetrack.worker.run import Run
from probetrack.worker.stage import RunContext
from probetrack.worker.tracking_contexts import load_tracking_context


def load_live_run(backend, site_id):
    """Take the site's lease from any previous holder, and recover its live run."""
    with backend.database.begin() as connection:
        connection.exec_driver_sql("DELETE FROM workers")
        ensure_partitions(connection, time.time())
        site = load_site(connection, site_id)
        lease = rebalance_leases(connection, "test")[site.key]
        tracking_context = load_tracking_context(connection, site)
    return Run(RunContext(backend, site, tracking_context, LIVE, lease.epoch))
