"""Sites and their radio models."""

import threading
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sqlalchemy as sa
from cachetools import LRUCache
from sqlalchemy.dialects.postgresql import ARRAY, JSONB, insert

from probetrack.analytics.area_keys import AreaMapping
from probetrack.common.errors import ConflictError, InputError, NotFoundError
from probetrack.common.records import UNKNOWN_SNIFFER, Ints
from probetrack.radio.model import RadioModel
from probetrack.site.days import FormerSchedule
from probetrack.site.plan import Site, SiteHistory
from probetrack.site.privacy import Privacy
from probetrack.store.areas import match_areas, register_areas, select_keys_by_id
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, load_schema, metadata
from probetrack.store.zone_erasures import request_zone_erasure

MAX_REGISTRY_SIZE = 32_000

sites = sa.Table(
    "sites",
    metadata,
    sa.Column("key", sa.Integer, sa.Identity(), primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("plan", JSONB, nullable=False),
    # Incremented by each change of plan, for optimistic concurrency control.
    sa.Column("revision", sa.Integer, nullable=False),
    # The active model; 0 means the default path-loss parameters.
    sa.Column("model_version", sa.Integer, nullable=False, server_default="0"),
    # Incremented by each change of enrolments, and by each zone erasure request.
    sa.Column("enrolment", sa.Integer, nullable=False, server_default="0"),
    # The sniffer registry: every id that the site has had. Stored readings hold indexes into it.
    sa.Column("roster", ARRAY(sa.Text), nullable=False),
    # A list of FormerSchedule tuples, oldest first.
    sa.Column("former_schedules", JSONB, nullable=False, server_default="[]"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

models = sa.Table(
    "models",
    metadata,
    define_site_column(),
    sa.Column("version", sa.Integer, primary_key=True),
    sa.Column("origin", sa.Text, nullable=False),
    sa.Column("created", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("document", sa.Text, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


@dataclass(frozen=True)
class StoredSite:
    key: int
    id: str
    plan: Site
    revision: int
    model_version: int
    sniffer_registry: list[str]

    def to_registry_indexes(self, sniffers: Ints) -> Ints:
        """Map indexes into the plan's sniffers to registry indexes, which never change."""
        index_by_id = {name: index for index, name in enumerate(self.sniffer_registry)}
        return np.array([index_by_id[name] for name in self.plan.sniffer_ids], np.int16)[sniffers]

    def to_plan_indexes(self, registry_indexes: Ints) -> Ints:
        """Map registry indexes to the plan's, or to UNKNOWN_SNIFFER if the plan lacks the id."""
        index_by_id = {name: index for index, name in enumerate(self.plan.sniffer_ids)}
        indexes = [index_by_id.get(name, UNKNOWN_SNIFFER) for name in self.sniffer_registry]
        return np.array([*indexes, UNKNOWN_SNIFFER], np.int16).take(registry_indexes, mode="clip")


# Validating a large plan's polygons takes longer than most requests, so plans are parsed once.
_plans_by_digest: LRUCache[str, Site] = LRUCache(2_048)
_cache_lock = threading.Lock()
_SELECT_SITES = sa.select(
    *(column for column in sites.c if column.name != "plan"),
    sa.func.md5(sa.cast(sites.c.plan, sa.Text)).label("digest"),
    select_keys_by_id(sites.c.key, "floor"),
    select_keys_by_id(sites.c.key, "zone"),
)


def load_site(connection: sa.Connection, site_id: str) -> StoredSite:
    row = connection.execute(_SELECT_SITES.where(sites.c.id == site_id)).first()
    if row is None:
        raise NotFoundError(f"there is no site {site_id!r}")
    return _build_stored_site(connection, row)


def find_locked_site(connection: sa.Connection, site_id: str) -> StoredSite | None:
    """Lock the site as `lock_site` does and load it, or return None if it does not exist."""
    query = sa.select(sites.c.key).filter_by(id=site_id).with_for_update(key_share=True)
    return None if connection.scalar(query) is None else load_site(connection, site_id)


def list_sites(connection: sa.Connection) -> list[StoredSite]:
    rows = connection.execute(_SELECT_SITES.order_by(sites.c.id)).all()
    return [_build_stored_site(connection, row) for row in rows]


def _build_stored_site(connection: sa.Connection, row: sa.Row[*tuple[Any, ...]]) -> StoredSite:
    with _cache_lock:
        plan = _plans_by_digest.get(row.digest)
    if plan is None:
        row = connection.execute(
            _SELECT_SITES.add_columns(sites.c.plan).where(sites.c.key == row.key)
        ).one()
        plan = Site.model_validate(row.plan)
        with _cache_lock:
            _plans_by_digest[row.digest] = plan
    if row.floor_keys or row.zone_keys or row.former_schedules:
        schedules = tuple(FormerSchedule(*fields) for fields in row.former_schedules)
        plan = plan.with_history(SiteHistory(row.floor_keys or {}, row.zone_keys or {}, schedules))
    return StoredSite(row.key, row.id, plan, row.revision, row.model_version, row.roster)


def load_retention_s(connection: sa.Connection, site_key: int) -> int:
    """Return the retention period of the site's privacy profile, without loading its plan."""
    document = connection.scalar(sa.select(sites.c.plan["privacy"]).where(sites.c.key == site_key))
    return Privacy.model_validate(document or {}).retention_s


def refresh_timezone(connection: sa.Connection, site: StoredSite) -> StoredSite:
    """Return `site` with the stored time zone, which a worker may not have loaded yet."""
    timezone = connection.scalar(sa.select(sites.c.plan["timezone"]).filter_by(key=site.key))
    return replace(site, plan=site.plan.model_copy(update={"timezone": timezone}))


def save_site(
    connection: sa.Connection, site_id: str, plan: Site, *, expected_revision: int | None = None
) -> StoredSite:
    """Create or replace a site. `expected_revision` (0 for a new site) prevents lost updates.

    Where the plan makes more area private, this also requests the erasure of its positions.
    """
    document = plan.model_dump(mode="json", exclude_defaults=True)
    placeholder = insert(sites).values(id=site_id, plan=document, revision=0, roster=[])
    connection.execute(placeholder.on_conflict_do_nothing())
    site_filter = sites.c.id == site_id
    current = sa.select(sites.c.revision, sites.c.roster).where(site_filter)
    revision, roster = connection.execute(current.with_for_update(key_share=True)).one()
    if expected_revision not in (None, revision):
        raise ConflictError(
            f"the site {site_id!r} already exists"
            if expected_revision == 0
            else "the site was changed by someone else"
            f" (revision {revision}, not {expected_revision})"
        )
    roster = list(dict.fromkeys([*roster, *plan.sniffer_ids]))
    if len(roster) > MAX_REGISTRY_SIZE:
        raise InputError(f"sniffers: a site can use {MAX_REGISTRY_SIZE:,} sniffer ids in total")
    changes = {"plan": document, "revision": revision + 1, "roster": roster}
    previous = load_site(connection, site_id)
    connection.execute(sites.update().where(site_filter).values(changes))
    old_ids = match_areas(previous.plan, plan) if revision else AreaMapping({}, {})
    register_areas(connection, previous.key, plan, old_ids)
    site = load_site(connection, site_id)
    if revision:
        request_zone_erasure(connection, site.key, site.plan, previous.plan)
    return site


def lock_site(connection: sa.Connection, site_key: int) -> None:
    """Block other changes to the site until the transaction ends, but not the worker's commits."""
    query = sa.select(sites.c.key).filter_by(key=site_key)
    connection.execute(query.with_for_update(key_share=True))


def load_model(connection: sa.Connection, site_key: int, version: int) -> RadioModel:
    if version == 0:
        return RadioModel()
    query = sa.select(models.c.document).filter_by(site=site_key, version=version)
    if (document := connection.scalar(query)) is None:
        raise NotFoundError(f"there is no model version {version}")
    return RadioModel.model_validate_json(document)


def add_model(connection: sa.Connection, site_key: int, model: RadioModel, origin: str) -> int:
    """Store a model as the site's newest, activate it, and return its version."""
    lock_site(connection, site_key)
    latest_version = connection.scalar(
        sa.select(sa.func.max(models.c.version)).filter_by(site=site_key)
    )
    version: int = (latest_version or 0) + 1
    row = {"site": site_key, "version": version, "origin": origin}
    connection.execute(models.insert().values(**row, document=model.model_dump_json()))
    activate_model(connection, site_key, version)
    return version


def activate_model(connection: sa.Connection, site_key: int, version: int) -> None:
    connection.execute(sites.update().filter_by(key=site_key).values(model_version=version))


def delete_site(connection: sa.Connection, site_key: int) -> None:
    """Delete a site with all that is stored for it, also in tables that have no foreign key."""
    schema = load_schema()
    # A worker's commit locks its lease and then the site, so the other order could deadlock.
    connection.execute(schema.tables["leases"].delete().filter_by(site=site_key))
    connection.execute(sites.delete().filter_by(key=site_key))
    for table in schema.sorted_tables:
        if "site" in table.c and not table.c.site.foreign_keys:
            connection.execute(table.delete().filter_by(site=site_key))
