"""List a site's events under a privacy policy, and audit access to device events."""

import polars as pl
import sqlalchemy as sa

from probetrack.analytics.areas import find_area
from probetrack.analytics.metrics.privacy_policy import VIEWER_POLICY, PrivacyPolicy
from probetrack.store import audit
from probetrack.store.events import load_events
from probetrack.store.sites import StoredSite
from probetrack.store.tokens import Token


def list_site_events(
    connection: sa.Connection,
    site: StoredSite,
    token: Token,
    policy: PrivacyPolicy = VIEWER_POLICY,
    *,
    time_range: tuple[float, float],
    zone_id: str | None,
    device_name: str | None,
    before_id: int | None,
    limit: int,
) -> pl.DataFrame:
    """Return events, newest first. `token` identifies the reader in the audit log."""
    column_values: dict[str, object] = {}
    if zone_id is not None:
        column_values["zone"] = find_area(site.plan, None, zone_id).zone
    if device_name is not None:
        column_values["name"] = device_name
    if not policy.shows_devices:
        column_values["device"] = None
    table = load_events(connection, site, time_range, column_values, before_id, limit)
    if table["device"].is_not_null().any():
        audit.record_action(connection, site.key, token, "events", device_name)
    return policy.round_event_counts(table)
