"""Retention by the wall clock, when no input advances the watermark."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import sqlalchemy as sa

from probetrack.analytics.categories import Category
from probetrack.api.live import channel, frames
from probetrack.application.enrolment import enrol_address
from probetrack.common.identifiers import encode_device_name
from probetrack.common.records import allocate_readings
from probetrack.site.privacy import DAY_S, Privacy
from probetrack.store import runs
from probetrack.store.enrolled import Enrolment
from probetrack.store.events import load_device_zones
from probetrack.store.leases import leases, load_worker_leases
from probetrack.store.partitions import ensure_partitions
from probetrack.store.positions import positions
from probetrack.store.rollups import dwell_rollups
from probetrack.store.sites import save_site
from probetrack.stream.chunks import CHUNK_FIELD, pack_chunk
from probetrack.stream.feed import FEED_TTL_S
from probetrack.stream.keys import get_feed_key, get_readings_key, get_replay_key
from probetrack.worker import site_worker
from probetrack.worker.expiry import get_state_lifetime_s
from probetrack.worker.live_source import LiveReadingSource
from probetrack.worker.reading_source import WatermarkUpdate
from tests.support.batch_feeder import BatchFeeder
from tests.support.privacy import ADDRESS, make_plan, make_stationary_readings
from tests.support.rooms import ROOM

DEVICE, REPLAY_ID = 0x1122334455667788, "a" * 32
PROFILES = ["standard", "short", "count-only"]


class SteppedSite:
    """A site whose worker the test steps, with a wall clock that the test sets."""

    def __init__(self, backend, site_id, commit_executor, profile):
        self.backend, self.commit_executor, self.start = backend, commit_executor, time.time() - 300
        plan = ROOM.model_copy(update={"privacy": Privacy(profile=profile)})
        with backend.database.begin() as connection:
            ensure_partitions(connection, time.time())
            self.site = save_site(connection, site_id, plan)
            address = bytes.fromhex(ADDRESS.replace(":", ""))
            enrolment = Enrolment(address, "cart 7", Category.VISITOR)
            enrol_address(connection, self.site, enrolment, time.time())
            connection.execute(leases.insert().values(site=self.site.key, worker=site_id, epoch=1))
        self.feeder, self.channel = (
            BatchFeeder(backend, site_id, plan),
            channel.Channel(backend, site_id),
        )
        self.restart_worker()

    def restart_worker(self):
        lease = self.run_transaction(
            lambda connection: load_worker_leases(connection, self.site.id)
        )[self.site.key]
        self.worker = site_worker.SiteWorker(self.backend, lease, self.commit_executor)

    def run_transaction(self, function):
        with self.backend.database.begin() as connection:
            return function(connection)

    def step_worker(self, elapsed_s=0):
        self.worker.step_runs(time.time() + elapsed_s)
        self.worker.wait_for_commit()

    def send_stationary_bursts(self, offset_s):
        """Send five bursts of each of two devices, and a sixth that stays open."""
        start, devices = self.start + offset_s, (DEVICE, self.feeder.compute_pseudonym(ADDRESS))
        readings = np.concatenate(
            [make_stationary_readings(start, device, 5, 5, 6) for device in devices]
        )
        readings["randomized"], readings["signature"] = readings["device"] == DEVICE, 77
        self.feeder.send_readings(readings, start + 5.1)
        self.step_worker()

    def load_column(self, column):
        query = sa.select(column).filter_by(site=self.site.key)
        return self.run_transaction(lambda connection: connection.scalars(query).all())

    def load_whereabouts(self):
        return self.run_transaction(lambda connection: load_device_zones(connection, self.site))

    def load_progress(self, run_id=runs.LIVE):
        return self.run_transaction(
            lambda connection: runs.load_checkpoint_and_journal(connection, self.site.key, run_id)
        )

    def assert_no_device_state(self, run_id=runs.LIVE):
        checkpoint, journal = self.load_progress(run_id)
        assert journal == []
        for device in DEVICE, encode_device_name("cart 7"):
            assert np.int64(device).tobytes() not in checkpoint
        assert b"cart 7" not in checkpoint
        arrays = np.load(io.BytesIO(checkpoint))
        record_arrays = {name for name in arrays if arrays[name].dtype.names and arrays[name].size}
        assert record_arrays <= {"analytics/street_tally"}


@pytest.fixture
def make_site(backend, site_id, monkeypatch):
    monkeypatch.setattr(site_worker, "SNAPSHOT_INTERVAL_S", 0)
    with ThreadPoolExecutor(1) as commit_executor:
        yield lambda profile="standard": SteppedSite(backend, site_id, commit_executor, profile)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("server_was_off", [False, True])
def test_an_outage_expires_all_state_and_spooled_readings_still_count(
    make_site, profile, server_was_off
):
    site = make_site(profile)
    site.send_stationary_bursts(0)
    assert np.int64(DEVICE).tobytes() in site.load_progress()[0]
    site.send_stationary_bursts(10)
    keeps_tracks = profile != "count-only"
    assert site.load_whereabouts() == ({"cart 7": []} if keeps_tracks else {})
    if server_was_off:
        site.restart_worker()

    site.step_worker(35 * DAY_S if server_was_off else get_state_lifetime_s(site.site.plan) + 1)

    site.assert_no_device_state()
    assert site.channel.get_open_visits().is_empty()
    assert site.load_whereabouts() == ({"cart 7": None} if keeps_tracks else {})
    assert site.backend.redis.xlen(get_readings_key(site.site.id, "s0")) == 0
    dwell_counts = site.load_column(dwell_rollups.c.visits)
    assert dwell_counts

    site.restart_worker()
    site.send_stationary_bursts(20)
    site.restart_worker()
    site.step_worker()

    [status] = site.load_column(runs.runs.c.status)
    assert "late" not in status["sniffers"]["s0"]["counts"]
    assert status["positions"] == 2 * (6 + 5 + 5)
    assert len(site.load_column(positions.c.time)) == status["positions"] * keeps_tracks
    assert site.load_column(dwell_rollups.c.visits) == dwell_counts


def test_visits_are_hidden_after_their_timeout_and_continue_from_the_spool(make_site):
    site = make_site("short")
    site.send_stationary_bursts(0)
    site.step_worker(ROOM.tracking.visit_timeout_s - 60)
    visits = set(site.channel.get_open_visits()["visit"])
    assert len(visits) == 2

    site.step_worker(ROOM.tracking.visit_timeout_s + 1)
    assert site.channel.get_open_visits().is_empty()

    site.send_stationary_bursts(10)
    assert set(site.channel.get_open_visits()["visit"]) == visits


def test_current_zones_expire_while_time_advances_with_every_sniffer_offline(
    make_site, monkeypatch
):
    site = make_site()
    site.send_stationary_bursts(0)
    site.feeder.send_readings(allocate_readings(0), site.start + 10)
    site.step_worker()
    monkeypatch.setattr(
        LiveReadingSource,
        "compute_watermark",
        lambda _, now, __: WatermarkUpdate(now, ROOM.sniffer_ids),
    )

    for hours in range(1, 25):
        site.step_worker(hours * 3_600)
        if hours == 1:
            assert site.load_whereabouts() == {"cart 7": []}

    assert site.load_whereabouts() == {"cart 7": None}


@pytest.mark.parametrize("profile", PROFILES)
def test_an_abandoned_replay_is_purged_and_can_be_resumed(make_site, profile):
    site = make_site(profile)
    key, redis = get_replay_key(site.site.id, REPLAY_ID), site.backend.redis

    def add_chunk(index, watermark):
        readings = make_stationary_readings(1_000 + 10 * index, DEVICE, 5, 5)
        chunk = pack_chunk(index, readings, watermark, ROOM.sniffer_ids, {DEVICE: "cart 7"})
        site.run_transaction(
            lambda connection: runs.request_run(connection, site.site.key, REPLAY_ID)
        )
        redis.xadd(key, {CHUNK_FIELD: chunk})

    for index in 0, 1:  # Twice, since a resumed replay can be abandoned again.
        add_chunk(index, 1_010 + 10 * index)
        site.worker.sync_inputs({REPLAY_ID}, set())
        site.step_worker()
        assert b"cart 7" in site.load_progress(REPLAY_ID)[0]
        add_chunk(index + 1, np.inf)  # No worker reads it.
        site.worker.sync_inputs(set(), set())
        update_runs = runs.runs.update().filter_by(site=site.site.key)
        with site.backend.database.begin() as connection:
            connection.execute(update_runs.values(requested=sa.func.now() - timedelta(1)))

        site.step_worker()

        site.assert_no_device_state(REPLAY_ID)
        assert not redis.exists(key)

    add_chunk(2, np.inf)
    site.worker.sync_inputs({REPLAY_ID}, set())
    site.step_worker()
    state = site.run_transaction(
        lambda connection: runs.load_run_state(connection, site.site.key, REPLAY_ID)
    )
    assert (state.finished, state.status["positions"]) == (True, 15)


def test_an_exclusion_erases_the_device_from_an_unfinished_replay(make_site):
    site, cart = make_site(), encode_device_name("cart 7")
    readings = np.concatenate(
        [make_stationary_readings(1_000, device, 5, 5) for device in (DEVICE, cart)]
    )
    chunk = pack_chunk(0, readings, 1_010, ROOM.sniffer_ids, {cart: "cart 7"})
    site.run_transaction(lambda connection: runs.request_run(connection, site.site.key, REPLAY_ID))
    site.backend.redis.xadd(get_replay_key(site.site.id, REPLAY_ID), {CHUNK_FIELD: chunk})
    site.worker.sync_inputs({REPLAY_ID}, set())
    site.step_worker()
    assert np.int64(cart).tobytes() in site.load_progress(REPLAY_ID)[0]
    exclusion = Enrolment(bytes.fromhex(ADDRESS.replace(":", "")), None)

    site.run_transaction(
        lambda connection: enrol_address(connection, site.site, exclusion, time.time())
    )
    site.restart_worker()

    checkpoint, _ = site.load_progress(REPLAY_ID)
    assert np.int64(DEVICE).tobytes() in checkpoint
    assert np.int64(cart).tobytes() not in checkpoint
    assert b"cart 7" not in checkpoint


def test_the_feed_and_its_cache_expire_with_no_worker(make_site, monkeypatch):
    site = make_site()
    site.send_stationary_bursts(0)
    key, redis = get_feed_key(site.site.id), site.backend.redis
    monkeypatch.setattr(channel, "FEED_TIMEOUT_S", 0)
    assert len(site.channel.get_open_visits()) == 2
    assert 0 < redis.ttl(key) <= FEED_TTL_S

    redis.expire(key, 0)
    monkeypatch.setattr(frames, "MAX_FRAME_AGE_S", 0)

    assert site.channel.get_open_visits().is_empty()
    assert not any(len(frame.message.positions) for frame in site.channel.buffer.frames)
    site.step_worker()
    assert len(site.channel.get_open_visits()) == 2


def test_open_visits_in_a_newly_private_zone_are_hidden_with_no_worker(make_site):
    site = make_site()
    site.send_stationary_bursts(0)
    assert len(site.channel.get_snapshot()[0].message.positions) == 2

    site.run_transaction(lambda connection: save_site(connection, site.site.id, make_plan()))

    assert site.channel.get_snapshot()[0].message.positions.is_empty()
