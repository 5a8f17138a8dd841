"""Publish an event when a site or a zone exceeds its capacity, and when it falls below again."""

import time
from collections.abc import Mapping

import sqlalchemy as sa

from probetrack.analytics.metrics.privacy_policy import VIEWER_POLICY
from probetrack.connections import Backend
from probetrack.site.plan import Site
from probetrack.store.events import (
    Event,
    add_events,
    clear_capacity_alarm,
    load_capacity_alarms,
    start_capacity_alarm,
)
from probetrack.store.leases import leases
from probetrack.store.sites import StoredSite
from probetrack.stream.feed import publish_events
from probetrack.worker.job import Job
from probetrack.worker.live_counts import estimate_live_counts

# Hysteresis: an alarm clears at this fraction of the capacity, and lasts at least this long.
ALARM_CLEAR_FRACTION = 0.9
MIN_ALARM_DURATION_S = 60.0


def _get_capacities(plan: Site) -> dict[str | None, int]:
    """Return the capacities that are set, by zone id, with None for the site."""
    capacities = {None: plan.capacity} | {zone.id: zone.capacity for zone in plan.zones}
    return {zone_id: capacity for zone_id, capacity in capacities.items() if capacity is not None}


def update_capacity_alarms(
    connection: sa.Connection,
    site: StoredSite,
    people_by_zone: Mapping[str | None, float],
    now: float,
) -> list[Event]:
    """Start and clear alarms, and return their events. An unknown count changes nothing."""
    alarm_start_times = load_capacity_alarms(connection, site.key)
    capacities = _get_capacities(site.plan)
    for zone_id in alarm_start_times.keys() - capacities.keys():
        clear_capacity_alarm(connection, site.key, zone_id)
    events = []
    for zone_id, capacity in capacities.items():
        if (people := people_by_zone.get(zone_id)) is None:
            continue
        if zone_id not in alarm_start_times:
            # The estimate must round to more than the capacity.
            if people >= capacity + 0.5 and start_capacity_alarm(
                connection, site.key, zone_id, now
            ):
                events.append(
                    Event(now, "over-capacity", zone_id, people=people, capacity=capacity)
                )
        elif (
            people <= ALARM_CLEAR_FRACTION * capacity
            and now >= alarm_start_times[zone_id] + MIN_ALARM_DURATION_S
            and clear_capacity_alarm(connection, site.key, zone_id)
        ):
            events.append(Event(now, "back-to-normal", zone_id, people=people, capacity=capacity))
    return events


def _check_capacities(backend: Backend, site: StoredSite) -> None:
    with backend.database.begin() as connection:
        counts = estimate_live_counts(connection, site) if _get_capacities(site.plan) else {}
        people_by_zone = {zone_id: count["people"] for zone_id, count in counts.items()}
        events = update_capacity_alarms(connection, site, people_by_zone, round(time.time(), 3))
        if not events:
            return
        stored = add_events(connection, site.key, events)
        epoch = connection.execute(sa.select(leases.c.epoch).filter_by(site=site.key)).scalar_one()
    # Viewers receive these events from the live feed too.
    publish_events(backend.redis, site.id, epoch, VIEWER_POLICY.round_event_counts(stored))


JOB = Job(2, _check_capacities)
