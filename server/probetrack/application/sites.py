"""Save and delete sites, with the credentials and Redis keys that depend on them."""

import time
from contextlib import suppress

import sqlalchemy as sa

from probetrack.connections import TRANSIENT_ERRORS, Backend
from probetrack.radio.matching import check_model
from probetrack.radio.model import RadioModel
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.site.plan import Site
from probetrack.store import sites
from probetrack.store.area_references import update_area_references
from probetrack.store.keys import record_former_schedule
from probetrack.store.rollup_timezone import realign_rollups
from probetrack.store.sites import StoredSite
from probetrack.store.sniffers import delete_orphaned_credentials
from probetrack.stream.keys import delete_site_keys
from probetrack.stream.logins import revoke_site_logins, sync_logins
from probetrack.track.methods import make_tracker


def validate_tracker(plan: Site, model: RadioModel) -> None:
    """Raise InputError if the plan's tracking method cannot run with `model`.

    The worker would fail on the same error, where no user sees the reason.
    """
    make_tracker(plan.tracking.method, build_tracking_context(plan, model))


def apply_site_change(
    backend: Backend,
    site_id: str,
    plan: Site,
    imported_model: RadioModel | None,
    expected_revision: int | None,
) -> StoredSite:
    """Create or replace a site, and revoke the credentials of sniffers that `plan` omits."""
    with backend.database.begin() as connection:
        previous = sites.find_locked_site(connection, site_id)
        site = sites.save_site(connection, site_id, plan, expected_revision=expected_revision)
        if previous is not None:
            _update_dependent_rows(connection, previous.plan, site)
            site = sites.load_site(connection, site_id)
        if imported_model is not None:
            check_model(plan, imported_model)
            sites.add_model(connection, site.key, imported_model, "import")
            site = sites.load_site(connection, site_id)
        validate_tracker(plan, sites.load_model(connection, site.key, site.model_version))
        has_revoked = delete_orphaned_credentials(connection, site, time.time())
        if previous is not None and previous.plan.timezone != plan.timezone:
            realign_rollups(connection, site)  # Last, because the worker's commits wait for it.
    if has_revoked:
        with suppress(
            *TRANSIENT_ERRORS
        ):  # The plan is saved, and the worker's logins job retries this.
            sync_logins(backend, site)
    return site


def _update_dependent_rows(connection: sa.Connection, old_plan: Site, site: StoredSite) -> None:
    """Update the data that depends on `old_plan`'s ids or key schedule."""
    plan = site.plan
    update_area_references(connection, site.key, old_plan, plan)
    if plan.day_schedule != old_plan.day_schedule:
        record_former_schedule(connection, site.key, old_plan.day_schedule, time.time())


def purge_site(backend: Backend, site: StoredSite) -> None:
    """Delete the site's rows in Postgres, and its users and keys in Redis."""
    with backend.database.begin() as connection:
        sites.delete_site(connection, site.key)
    revoke_site_logins(backend.redis, site.id)
    delete_site_keys(backend.redis, site.id)
