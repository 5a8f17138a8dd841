"""The occupancy of every area over the last few minutes."""

from typing import NamedTuple

import numpy as np
import polars as pl
import sqlalchemy as sa

from probetrack.analytics.areas import WHOLE_SITE, Area, list_areas
from probetrack.analytics.metrics.area_metrics import (
    DEVICE_METRICS,
    PEOPLE_METRICS,
    blend_recent_windows,
    compute_occupancy,
)
from probetrack.analytics.metrics.privacy_policy import VIEWER_POLICY, PrivacyPolicy
from probetrack.analytics.periods import WINDOW_S
from probetrack.store.head_counts import load_occupancy_models
from probetrack.store.rollup_queries import load_rollup_progress, load_sums
from probetrack.store.sites import StoredSite


class CurrentOccupancy(NamedTuple):
    time: float | None  # None if the site has no roll-ups
    is_stale: bool  # the values are from a replay, or are null because no sniffer reports
    table: pl.DataFrame  # one row each for the site, its floors and its zones


def estimate_current_occupancy(
    connection: sa.Connection, site: StoredSite, policy: PrivacyPolicy = VIEWER_POLICY
) -> CurrentOccupancy:
    """With no live sniffer, return the occupancy at the end of a replay if that is more recent."""
    live_until, replayed_until, is_fresh = load_rollup_progress(connection, site.key)
    is_replayed = not is_fresh and (replayed_until or 0) > (live_until or 0)
    latest_time = replayed_until if is_replayed else live_until
    # During an outage, query time 0. It has no uptime, so every metric is null.
    query_time = (latest_time or 0) if is_fresh or is_replayed else 0
    window_start = int(query_time // WINDOW_S * WINDOW_S)
    bin_edges = np.array([window_start - WINDOW_S, window_start, window_start + WINDOW_S])
    areas, models = list_areas(site.plan), load_occupancy_models(connection, site)
    windows = load_sums(connection, site, areas, bin_edges, WINDOW_S)
    sums = policy.round_sums(blend_recent_windows(windows, query_time % WINDOW_S), models)
    capacities = {Area(zone.floor, zone.id): zone.capacity for zone in site.plan.zones}
    capacities[WHOLE_SITE] = site.plan.capacity
    table = compute_occupancy(sums, models).drop("peak")
    table = table.with_columns(capacity=pl.Series(list(map(capacities.get, areas)), dtype=pl.Int64))
    table = policy.suppress_small_counts(table, PEOPLE_METRICS + DEVICE_METRICS, DEVICE_METRICS)
    return CurrentOccupancy(latest_time, not is_fresh, table)


def find_suppressed_areas(connection: sa.Connection, site: StoredSite) -> set[Area]:
    """Return the areas whose current occupancy is withheld from viewers."""
    table = estimate_current_occupancy(connection, site, VIEWER_POLICY).table
    return {Area(*row) for row in table.filter("withheld").select(Area._fields).iter_rows()}
