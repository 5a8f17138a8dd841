"""Store the roll-ups of pipeline steps in the test process, with no worker."""

import numpy as np

from probetrack.analytics.aggregation.aggregator import RollupAggregator
from probetrack.store.rollup_writes import add_rollup_delta
from probetrack.store.sites import save_site


def store_steps(connection, site_id, plan, steps, *, is_live=False):
    """Create the site `site_id` with the roll-ups of `steps`, and return it."""
    site = save_site(connection, site_id, plan)
    aggregator = RollupAggregator(site.plan, np.ones(len(plan.sniffers), np.bool_), is_live=is_live)
    for delta in filter(None, map(aggregator.process_step, steps)):
        add_rollup_delta(connection, site, delta, is_live=is_live)
    return site
