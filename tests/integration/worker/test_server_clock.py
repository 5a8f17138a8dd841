"""A site recovers from a wrong server clock. Redis's clock is set through explicit entry ids."""

import threading
import time
from datetime import timedelta

import numpy as np
import pytest
import sqlalchemy as sa

from probetrack.api.routes.health import check_health
from probetrack.application.sniffer_health import load_sniffer_reports
from probetrack.store import leases
from probetrack.store.erasure import delete_expired_rows
from probetrack.store.keys import ensure_day_keys
from probetrack.store.partitions import ensure_partitions
from probetrack.store.positions import positions
from probetrack.store.rollup_queries import load_latest_time
from probetrack.store.runs import LIVE, load_checkpoint_and_journal
from probetrack.store.sites import delete_site, save_site
from probetrack.stream.batches import pack_records
from probetrack.stream.entries import read_redis_time
from probetrack.worker import checkpoint, loop
from probetrack.worker import run as run_module
from probetrack.worker.run import Run
from probetrack.worker.stage import RunContext
from probetrack.worker.tracking_contexts import load_tracking_context
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, format_stream_key, pack_batch
from tests.support.rooms import ROOM, make_room_burst
from tests.support.servers import wait_until

INTERVAL_S = 0.5


class ClockedSite:
    """A live run, and sniffers that write to it. `time` is the true time."""

    def __init__(self, backend, site_id):
        self.backend, self.time, self.clock_error_s = backend, time.time() - 300, 0
        self._sequence = self._id_ms = 0
        with backend.database.begin() as connection:
            ensure_partitions(connection, time.time())
            self.stored_site = save_site(connection, site_id, ROOM)
            leases.renew_worker(connection, site_id)
            connection.execute(
                leases.leases.insert().values(site=self.stored_site.key, worker=site_id, epoch=1)
            )
            self._tracking_context = load_tracking_context(connection, self.stored_site)
        self.restart_run()

    def restart_run(self):
        self.run = Run(RunContext(self.backend, self.stored_site, self._tracking_context, LIVE, 1))

    def get_server_time(self):
        return self.time + self.clock_error_s

    def send_burst(self, kind, device, sniffer_error_s):
        self._sequence += 1
        # As Redis does for `*`: an id never decreases.
        self._id_ms = max(self._id_ms, int(self.get_server_time() * 1000))
        until = self.time + sniffer_error_s - 0.01
        for name, reading in zip(
            ROOM.sniffer_ids, make_room_burst(until, device, 8, 7), strict=True
        ):
            if kind == "plain":
                fields = {"time": until, "device": f"cart {device}", "rssi": float(reading["rssi"])}
            else:
                batch = Batch(1, self._sequence, until, pack_records(np.array([reading])), {})
                fields = {BATCH_FIELD: pack_batch(batch)}
            self.backend.redis.xadd(
                format_stream_key(self.stored_site.id, name), fields, f"{self._id_ms}-*"
            )

    def simulate_interval(self, duration_s, kind, device, sniffer_error_s=0):
        for _ in range(int(duration_s / INTERVAL_S)):
            self.time += INTERVAL_S
            self.run.poll_streams(self.get_server_time() - 0.1)
            self.send_burst(kind, device, sniffer_error_s)
            self.run.poll_streams(self.get_server_time())
            self.commit_steps(checkpoint=False)

    def commit_steps(self, *, checkpoint):
        if commit := self.run.prepare_commit(checkpoint=checkpoint):
            commit()

    def count_positions(self, start, end):
        query = sa.select(sa.func.count()).where(
            positions.c.site == self.stored_site.key, positions.c.time.between(start, end)
        )
        with self.backend.database.connect() as connection:
            return connection.scalar(query)

    def get_sniffer_state(self):
        return load_sniffer_reports(self.backend, self.stored_site)[0].diagnosis.state


@pytest.fixture
def site(backend, site_id, monkeypatch):
    clocked_site = ClockedSite(backend, site_id)
    for module in "worker.run", "application.sniffer_health":
        monkeypatch.setattr(
            f"probetrack.{module}.{read_redis_time.__name__}",
            lambda _: clocked_site.get_server_time(),
        )
    monkeypatch.setattr(run_module, "STATUS_INTERVAL_S", 0)
    yield clocked_site
    with backend.database.begin() as connection:
        delete_site(connection, clocked_site.stored_site.key)
        leases.deregister_worker(connection, site_id)


@pytest.mark.parametrize("clock_error_s", [7_200, -7_200, 40])
@pytest.mark.parametrize("kind", ["plain", "agent"])
@pytest.mark.parametrize("restart_from", [None, "journal", "checkpoint"])
def test_a_site_recovers_from_a_wrong_server_clock(site, clock_error_s, kind, restart_from):
    # An agent takes the server's time, some seconds after each change.
    agent_error_s = clock_error_s if kind == "agent" else 0
    site.simulate_interval(3, kind, 1)
    site.clock_error_s = clock_error_s
    site.simulate_interval(3, kind, 1)
    site.simulate_interval(12, kind, 1, agent_error_s)
    site.clock_error_s = 0
    if restart_from:
        site.commit_steps(checkpoint=restart_from == "checkpoint")
        site.restart_run()
    site.simulate_interval(3, kind, 1, agent_error_s)
    site.simulate_interval(1, kind, 1)
    start = site.time

    site.simulate_interval(8, kind, 2)

    assert site.count_positions(start, start + 5) == 5 / INTERVAL_S
    assert site.run.processor.pipeline.watermark == pytest.approx(site.time, abs=1)
    assert site.get_sniffer_state() == "healthy"
    assert check_health(site.backend) == {"status": "ok"}
    with site.backend.database.connect() as connection:
        assert load_latest_time(connection, site.stored_site.key) == pytest.approx(site.time, abs=7)

    now = site.time
    expected_visits, expected_state = (
        site.run.processor.get_open_visits(now),
        site.run.processor.source.state["sniffers"],
    )
    site.time += 60  # Journal replay must not depend on the clock.
    site.restart_run()
    assert site.run.processor.get_open_visits(now).equals(expected_visits)
    for name, sniffer in site.run.processor.source.state["sniffers"].items():
        assert sniffer | {"boots": None} == expected_state[name] | {"boots": None}


def test_health_reports_readings_that_are_dropped_as_late(site):
    site.simulate_interval(3, "plain", 1)
    site.clock_error_s = 7_200

    site.simulate_interval(3, "plain", 1)

    assert site.get_sniffer_state() == "lagging"
    assert check_health(site.backend) == {"status": "degraded"}


@pytest.mark.parametrize("error_days", [1, 2, 400])
def test_a_key_that_a_fast_clock_destroyed_is_replaced(site, error_days):
    now = time.time()
    with site.backend.database.connect() as connection:  # Rolled back: it affects every site.
        old_keys = ensure_day_keys(connection, site.stored_site, now)
        delete_expired_rows(
            connection,
            site.stored_site.key,
            site.stored_site.plan.privacy,
            now + error_days * 86_400,
        )
        ensure_day_keys(connection, site.stored_site, now + error_days * 86_400)

        new_keys = ensure_day_keys(connection, site.stored_site, now)

        assert [key[:2] for key in new_keys] == [key[:2] for key in old_keys]
        assert new_keys[0].key != old_keys[0].key
        assert ensure_day_keys(connection, site.stored_site, now) == new_keys


def test_a_worker_reloads_its_sites_after_a_clock_step_back(site, monkeypatch):
    step_times, stop = {}, threading.Event()

    class RecordingSiteWorker(loop.SiteWorker):
        def step_runs(self, now):
            if self.lease.site_id == site.stored_site.id:
                step_times.setdefault(self, now)
            return super().step_runs(now)

    monkeypatch.setattr(loop, "SiteWorker", RecordingSiteWorker)
    monkeypatch.setattr(loop, read_redis_time.__name__, lambda _: time.time() + site.clock_error_s)
    thread = threading.Thread(target=loop.Worker(site.backend, site.stored_site.id, stop).run_loop)
    thread.start()
    try:
        wait_until(lambda: step_times)
        site.clock_error_s = -7_200
        wait_until(lambda: len(step_times) == 2)
    finally:
        stop.set()
        thread.join()

    first_time, reload_time = step_times.values()
    assert reload_time < first_time - 7_000


def test_a_newer_checkpoint_is_not_overwritten(site, monkeypatch):
    site.simulate_interval(3, "plain", 1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT_VERSION", checkpoint.FORMAT_VERSION + 1)
        site.commit_steps(checkpoint=True)
    with site.backend.database.connect() as connection:
        expected = load_checkpoint_and_journal(connection, site.stored_site.key, LIVE)

        with pytest.raises(checkpoint.CheckpointVersionError, match="upgrade probetrack"):
            site.restart_run()

        assert load_checkpoint_and_journal(connection, site.stored_site.key, LIVE) == expected


def test_a_worker_that_died_under_a_fast_clock_loses_its_sites(site):
    with site.backend.database.connect() as connection:
        connection.execute(
            leases.workers.update().values(expires=sa.func.now() + timedelta(hours=2))
        )

        assert site.stored_site.key in leases.rebalance_leases(connection, "successor")
