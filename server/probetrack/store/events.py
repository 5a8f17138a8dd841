"""Events, and their resulting state: enrolled devices' current zones, and capacity alarms."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import polars as pl
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, insert

from probetrack.common.identifiers import encode_device_name
from probetrack.common.tabular import format_visit_ids
from probetrack.site.privacy import MAX_RETENTION_DAYS
from probetrack.store.destinations import deliveries, destinations
from probetrack.store.enrolled import list_enrolments
from probetrack.store.policy import RetentionRule, declare_policy
from probetrack.store.positions import positions
from probetrack.store.schema import Timestamp, define_site_column, metadata
from probetrack.store.sites import StoredSite
from probetrack.store.zone_erasures import match_pending_rows

EventKind = Literal["enter", "leave", "over-capacity", "back-to-normal"]

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    define_site_column(primary_key=False),
    sa.Column("stored", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("time", sa.Double, nullable=False),
    sa.Column("event", sa.Text, nullable=False),
    sa.Column("zone", sa.Text),
    sa.Column("device", sa.BigInteger),
    sa.Column("name", sa.Text),
    sa.Column("visit", sa.BigInteger),
    sa.Column("people", sa.Double),
    sa.Column("capacity", sa.Integer),
    sa.Index(None, "site", "id"),
    sa.Index(None, "site", "stored"),
    info=declare_policy(
        erase_by=["visit", "device"],
        retention=[
            RetentionRule("stored", timedelta(MAX_RETENTION_DAYS)),
            RetentionRule("stored", "profile", if_not_null="device"),
        ],
        in_backup=True,
    ),
)

whereabouts = sa.Table(
    "whereabouts",
    metadata,
    define_site_column(),
    sa.Column("device", sa.BigInteger, primary_key=True),
    sa.Column("zones", ARRAY(sa.Text), nullable=False),
    info=declare_policy(erase_by=["device"], retention=[], in_backup=False),
)

full_zones = sa.Table(
    "full_zones",
    metadata,
    define_site_column(),
    sa.Column("zone", sa.Text, primary_key=True),  # "" for the whole site
    sa.Column("since", sa.Double, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)


class Event(NamedTuple):
    time: float
    event: EventKind
    zone: str | None
    device: int | None = None
    name: str | None = None
    visit: int | None = None
    people: float | None = None
    capacity: int | None = None


_PUBLIC_SCHEMA = pl.Schema(
    {
        "id": pl.Int64(),
        "time": pl.Float64(),
        "event": pl.String(),
        "zone": pl.String(),
        "device": pl.String(),
        "visit": pl.Int64(),
        "people": pl.Float64(),
        "capacity": pl.Int64(),
    }
)
# The public `device` is the enrolled name, never the identifier in the `device` column.
_PUBLIC_COLUMNS = [events.c["name" if name == "device" else name] for name in _PUBLIC_SCHEMA]


def add_events(
    connection: sa.Connection, site_key: int, new_events: Sequence[Event]
) -> pl.DataFrame:
    """Store `new_events`, queue them for each destination, and return their public columns."""
    statement = events.insert().returning(*_PUBLIC_COLUMNS, sort_by_parameter_order=True)
    rows = [{"site": site_key, **event._asdict()} for event in new_events]
    table = _build_event_table(connection.execute(statement, rows))
    event_ids = sa.func.unnest(sa.literal(table["id"].to_list(), ARRAY(sa.BigInteger)))
    # FOR KEY SHARE skips a destination that is being deleted. Its foreign key would otherwise fail
    # the whole transaction.
    site_destinations = sa.select(destinations.c.id).filter_by(site=site_key)
    locked_destinations = site_destinations.with_for_update(read=True, key_share=True).subquery()
    pairs = sa.select(locked_destinations.c.id, event_ids)
    connection.execute(deliveries.insert().from_select(["destination", "event"], pairs))
    return table


def load_events(
    connection: sa.Connection,
    site: StoredSite,
    time_range: tuple[float, float],
    column_values: Mapping[str, object],
    before_id: int | None,
    limit: int,
) -> pl.DataFrame:
    """Return the newest events in `time_range` that match `column_values`. None matches NULL."""
    start, end = time_range
    query = sa.select(*_PUBLIC_COLUMNS).filter_by(site=site.key, **column_values)
    query = query.where(_match_permitted_events(connection, site))
    query = query.where(events.c.time >= start, events.c.time < end)
    if before_id is not None:
        query = query.where(events.c.id < before_id)
    return _build_event_table(connection.execute(query.order_by(events.c.id.desc()).limit(limit)))


def load_undelivered_events(
    connection: sa.Connection, site: StoredSite, destination_id: int, limit: int
) -> list[dict[str, Any]]:
    """Return the payloads of a destination's oldest undelivered events."""
    query = sa.select(*_PUBLIC_COLUMNS).select_from(events.join(deliveries))
    query = query.where(
        deliveries.c.destination == destination_id, _match_permitted_events(connection, site)
    )
    rows = connection.execute(query.order_by(deliveries.c.event).limit(limit))
    return _build_event_table(rows).with_columns(site=pl.lit(site.id)).to_dicts()


def _match_permitted_events(connection: sa.Connection, site: StoredSite) -> sa.ColumnElement[bool]:
    """Return a filter that excludes the device events that the current plan forbids.

    It takes effect as soon as the plan changes. Background jobs delete those rows later.
    """
    private_zone_ids = [zone.id for zone in site.plan.zones if zone.private]
    is_pending_erasure = (
        sa.exists()
        .where(
            *(positions.c[name] == events.c[name] for name in ("site", "time", "device")),
            match_pending_rows(connection, site.key, positions),
        )
        .correlate(events)
    )
    is_in_public_zone = events.c.zone.not_in(private_zone_ids) & ~is_pending_erasure
    is_public = events.c.zone.is_(None) | is_in_public_zone
    privacy = site.plan.privacy
    is_retained = sa.func.now() - events.c.stored < timedelta(seconds=privacy.retention_s)
    is_servable = is_public & is_retained if privacy.keeps_tracks else sa.false()
    return events.c.device.is_(None) | is_servable


def _build_event_table(result: sa.Result[*tuple[Any, ...]]) -> pl.DataFrame:
    table = pl.DataFrame([tuple(row) for row in result], _PUBLIC_SCHEMA, orient="row")
    return table.with_columns(visit=format_visit_ids(table["visit"].fill_null(0).to_numpy()))


def delete_private_events(connection: sa.Connection, site: StoredSite) -> None:
    """Delete the device events in private zones, and all device zones if no tracks are kept."""
    if private_zone_ids := [zone.id for zone in site.plan.zones if zone.private]:
        is_private = events.c.device.is_not(None) & events.c.zone.in_(private_zone_ids)
        connection.execute(events.delete().filter_by(site=site.key).where(is_private))
    if not site.plan.privacy.keeps_tracks:
        delete_device_zones(connection, site.key)


def save_device_zones(
    connection: sa.Connection, site_key: int, zones_by_device: Mapping[int, list[str] | None]
) -> None:
    """Replace the current zones of each device in `zones_by_device`. None means it is off site."""
    is_replaced = whereabouts.c.device.in_(list(zones_by_device))
    connection.execute(whereabouts.delete().filter_by(site=site_key).where(is_replaced))
    rows = [
        {"device": device, "zones": zones}
        for device, zones in zones_by_device.items()
        if zones is not None
    ]
    if rows:
        connection.execute(whereabouts.insert().values(site=site_key), rows)


def delete_device_zones(connection: sa.Connection, site_key: int) -> None:
    connection.execute(whereabouts.delete().filter_by(site=site_key))


def load_device_zones(connection: sa.Connection, site: StoredSite) -> dict[str, list[str] | None]:
    """Return each enrolled device's current public zones by its name. None means it is off site."""
    if not site.plan.privacy.keeps_tracks:
        return {}
    public_zone_ids = {zone.id for zone in site.plan.zones if not zone.private}
    rows = connection.execute(sa.select(*whereabouts.c["device", "zones"]).filter_by(site=site.key))
    zones_by_device = {device: sorted(public_zone_ids & set(zones)) for device, zones in rows}
    names = [entry.name for entry in list_enrolments(connection, site.key)]
    return {
        name: zones_by_device.get(encode_device_name(name)) for name in names if name is not None
    }


def load_capacity_alarms(connection: sa.Connection, site_key: int) -> dict[str | None, float]:
    """Return the start time of each active capacity alarm, by zone id. None is the site."""
    query = sa.select(*full_zones.c["zone", "since"]).filter_by(site=site_key)
    return {row.zone or None: row.since for row in connection.execute(query)}


def start_capacity_alarm(
    connection: sa.Connection, site_key: int, zone_id: str | None, start_time: float
) -> bool:
    """Return False if the zone's alarm was already active."""
    statement = insert(full_zones).values(site=site_key, zone=zone_id or "", since=start_time)
    inserted = connection.scalar(statement.on_conflict_do_nothing().returning(full_zones.c.zone))
    return inserted is not None


def clear_capacity_alarm(connection: sa.Connection, site_key: int, zone_id: str | None) -> bool:
    """Return False if the zone had no active alarm."""
    statement = full_zones.delete().filter_by(site=site_key, zone=zone_id or "")
    return bool(connection.execute(statement).rowcount)
