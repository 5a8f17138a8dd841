"""Event storage, delivery queues and capacity alarms, on a real database."""

import time
from datetime import timedelta

import pytest
import sqlalchemy as sa

from probetrack.analytics.metrics.privacy_policy import VIEWER_POLICY
from probetrack.application.sites import apply_site_change
from probetrack.common.errors import InputError
from probetrack.site.privacy import Privacy
from probetrack.store import destinations, events
from probetrack.store.erasure import delete_expired_rows
from probetrack.store.events import Event
from probetrack.store.sites import save_site
from probetrack.worker.jobs.capacity import update_capacity_alarms
from tests.support.live_site import PLAN
from tests.support.rooms import ROOM

ENTRY = Event(1.0, "enter", "west", 7, "cart", 5)
ALARM = Event(2.0, "over-capacity", "east", people=3.0, capacity=2)
PRIVATE_ZONES = [zone.model_copy(update={"private": True}) for zone in PLAN.zones]


@pytest.fixture
def connection(backend):
    with backend.database.connect() as uncommitted:
        yield uncommitted


def add_destination(connection, site):
    return destinations.add_destination(
        connection, site.key, name="n", origin="unused", ciphertext="unused"
    )


def test_a_backlog_keeps_the_newest_deliveries_and_counts_the_dropped(
    connection, site_id, monkeypatch
):
    monkeypatch.setattr(destinations, "MAX_WAITING", 5)
    site = save_site(connection, site_id, PLAN)
    destination_id = add_destination(connection, site)
    event_ids = events.add_events(connection, site.key, [ALARM] * 8)["id"].to_list()
    update_delivery = destinations.deliveries.update().filter_by(event=event_ids[3])
    connection.execute(update_delivery.values(queued=sa.func.now() - timedelta(hours=25)))

    destinations.trim_backlogs(connection, site.key)

    assert [
        event["id"]
        for event in events.load_undelivered_events(connection, site, destination_id, 99)
    ] == event_ids[4:]
    [listed] = destinations.list_destinations(connection, site.key)
    assert (listed["waiting"], listed["dropped"]) == (4, 4)


def test_retry_delays_double_up_to_five_minutes(connection, site_id):
    site = save_site(connection, site_id, PLAN)
    destination_id, now = (
        add_destination(connection, site),
        connection.scalar(sa.select(sa.func.now())),
    )
    retry_delays_s = []
    for _ in range(11):
        destinations.record_failure(connection, destination_id, "down")
        [listed] = destinations.list_destinations(connection, site.key)
        retry_delays_s.append((listed["retry_at"] - now).total_seconds())
    assert retry_delays_s == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert not destinations.list_ready_destinations(connection, site.key)
    destinations.record_success(connection, destination_id, [])
    assert destinations.list_ready_destinations(connection, site.key)


def test_a_site_has_a_limited_number_of_destinations(connection, site_id):
    site = save_site(connection, site_id, PLAN)
    for _ in range(destinations.MAX_DESTINATIONS):
        add_destination(connection, site)
    with pytest.raises(InputError, match="20 destinations"):
        add_destination(connection, site)


@pytest.mark.parametrize(
    ("plan_update", "age_h", "expected_events"),
    [
        ({}, 25, ["enter", "over-capacity"]),
        ({}, 721, []),
        ({"privacy": Privacy(profile="short")}, 23, ["enter", "over-capacity"]),
        ({"privacy": Privacy(profile="short")}, 24, ["over-capacity"]),
        ({"privacy": Privacy(profile="count-only")}, 0, ["over-capacity"]),
        ({"zones": PRIVATE_ZONES}, 0, [ALARM.event]),
    ],
)
def test_events_are_retained_as_long_as_the_plan_allows(
    connection, site_id, plan_update, age_h, expected_events
):
    site = save_site(connection, site_id, PLAN.model_copy(update=plan_update))
    events.add_events(connection, site.key, [ENTRY, ALARM])
    backdate_events = events.events.update().values(stored=sa.func.now() - timedelta(hours=age_h))
    connection.execute(backdate_events.filter_by(site=site.key))

    delete_expired_rows(connection, site.key, site.plan.privacy, time.time(), margin_s=300)
    events.delete_private_events(connection, site)

    remaining_events = sa.select(events.events.c.event).filter_by(site=site.key)
    assert sorted(connection.scalars(remaining_events)) == expected_events


def test_a_count_that_fluctuates_around_the_capacity_raises_one_alarm(connection, site_id):
    zones = [zone.model_copy(update={"capacity": 100}) for zone in PLAN.zones]
    site = save_site(connection, site_id, PLAN.model_copy(update={"zones": zones}))
    people_by_time = {
        0: 99,
        10: 100.4,
        20: 101,
        30: 5,
        90: 99,
        100: 102,
        110: None,
        120: 91,
        130: 90,
    }
    people_by_time |= {140: 100, 150: 120}

    emitted_events = [
        (event.time, event.event, event.people)
        for now, count in people_by_time.items()
        for event in update_capacity_alarms(connection, site, {"east": count, "west": 3}, now)
    ]

    assert emitted_events == [
        (20, "over-capacity", 101),
        (130, "back-to-normal", 90),
        (150, "over-capacity", 120),
    ]
    assert not update_capacity_alarms(connection, save_site(connection, site_id, ROOM), {}, 160)
    assert not events.load_capacity_alarms(connection, site.key)


def test_viewer_policy_rounds_event_counts_and_suppresses_small_ones(connection, site_id):
    site = save_site(connection, site_id, PLAN)
    stored = events.add_events(
        connection, site.key, [ALARM._replace(people=people) for people in (3, 5, 13.2)]
    )
    assert VIEWER_POLICY.round_event_counts(stored)["people"].to_list() == [None, 5, 15]


def test_the_site_capacity_has_its_own_alarm(connection, site_id):
    site = save_site(connection, site_id, ROOM.model_copy(update={"capacity": 50}))

    emitted_events = [
        event
        for now, people in {0: 50, 10: 51, 20: 60, 80: 45}.items()
        for event in update_capacity_alarms(connection, site, {None: people}, now)
    ]

    assert emitted_events == [
        Event(10, "over-capacity", None, people=51, capacity=50),
        Event(80, "back-to-normal", None, people=45, capacity=50),
    ]


def test_events_follow_a_renamed_zone_and_not_a_reused_id(backend, site_id):
    def change_zones(zones):
        plan = PLAN.model_copy(update={"zones": zones})
        return apply_site_change(backend, site_id, plan, None, None)

    zones = {zone.id: zone for zone in PLAN.zones}
    site = change_zones(PLAN.zones)
    with backend.database.begin() as connection:
        events.add_events(connection, site.key, [ALARM, ALARM._replace(zone="west")])

    change_zones([zones["west"]])
    site = change_zones([zones["west"].model_copy(update={"id": "hall"}), zones["east"]])

    with backend.database.connect() as connection:
        stored = events.load_events(connection, site, (0, 10), {}, None, 10)
    assert stored["zone"].to_list() == ["hall", "east (removed)"]
