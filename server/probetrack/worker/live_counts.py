"""A site's exact live occupancy, for capacity alarms and for the destinations that admins set."""

import time

import sqlalchemy as sa

from probetrack.analytics.metrics.area_metrics import PEOPLE_METRICS
from probetrack.analytics.metrics.privacy_policy import OPERATOR_POLICY
from probetrack.application.current_occupancy import estimate_current_occupancy
from probetrack.store.sites import StoredSite

# An older estimate is not live: sniffers are sending their spools after an outage.
MAX_ESTIMATE_AGE_S = 300.0


def estimate_live_counts(
    connection: sa.Connection, site: StoredSite
) -> dict[str | None, dict[str, float]]:
    """Return PEOPLE_METRICS by zone id, with None for the site. Unknown counts are omitted."""
    occupancy = estimate_current_occupancy(connection, site, OPERATOR_POLICY)
    if occupancy.is_stale or (occupancy.time or 0) < time.time() - MAX_ESTIMATE_AGE_S:
        return {}
    return {
        row["zone"]: {name: row[name] for name in PEOPLE_METRICS}
        for row in occupancy.table.drop_nulls("people").iter_rows(named=True)
        if row["zone"] is not None or row["floor"] is None
    }
