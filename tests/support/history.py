"""A site whose worker and recomputation job the test steps, for tests of stored history."""

import hashlib
import math
import time
import uuid

import numpy as np
import polars as pl
import sqlalchemy as sa
from polars.testing import assert_frame_equal

from probetrack.analytics.metrics.heat import HEAT_CELL
from probetrack.application.history import request_reprocessing
from probetrack.application.replays import admit_replay
from probetrack.store import runs
from probetrack.store.leases import leases, load_worker_leases
from probetrack.store.partitions import ensure_partitions
from probetrack.store.recomputations import recomputations
from probetrack.store.schema import load_schema
from probetrack.store.sites import load_site, save_site
from probetrack.store.tokens import Token
from probetrack.stream.chunks import CHUNK_FIELD, list_time_spans, pack_chunk
from probetrack.stream.keys import get_replay_key
from probetrack.worker.recomputation.replacement import recompute_next_day
from probetrack.worker.site_worker import SiteWorker
from tests.support.batch_feeder import BatchFeeder

ADMIN = Token(1, "admin", "admin", None, None)
FIGURE_TABLES = [name for name in load_schema().tables if name.endswith("rollups")]


class HistorySite:
    def __init__(self, backend, commit_executor, plan):
        self.backend, self._commit_executor = backend, commit_executor
        self.id = f"site-{uuid.uuid4().hex[:8]}"
        with backend.database.begin() as connection:
            ensure_partitions(connection, time.time())
            key = save_site(connection, self.id, plan).key
            connection.execute(leases.insert().values(site=key, worker=self.id, epoch=1))
        self.feeder = BatchFeeder(backend, self.id, plan)
        self.restart_worker()

    def restart_worker(self):
        with self.backend.database.connect() as connection:
            self.site = load_site(connection, self.id)
            lease = load_worker_leases(connection, self.id)[self.site.key]
        self.worker = SiteWorker(self.backend, lease, self._commit_executor)

    def save_plan(self, plan):
        with self.backend.database.begin() as connection:
            save_site(connection, self.id, plan)
        self.worker.save_checkpoints()
        self.restart_worker()

    def step_worker(self):
        self.worker.step_runs(time.time())
        self.worker.wait_for_commit()

    def send_live(self, readings, start, end, step_s=50):
        """Send each step's readings with a heartbeat, and all earlier ones with the first step."""
        sent_until = -math.inf
        for until in [*np.arange(start, end, step_s).tolist(), end]:
            is_due = (readings["time"] >= sent_until) & (readings["time"] < until)
            self.feeder.send_readings(readings[is_due], until)
            self.step_worker()
            sent_until = until

    def replay(self, readings, labels=None):
        """Replay `readings` as one chunk, and return the replay's id."""
        replay_id = hashlib.sha256(repr(readings.tolist()).encode()).hexdigest()[:32]
        self.worker.sync_inputs(set(), set())
        with self.backend.database.begin() as connection:
            state = runs.load_run_state(connection, self.site.key, replay_id)
            if state and state.finished:
                return replay_id
            admit_replay(connection, self.site, replay_id, list_time_spans([readings], time.time()))
        chunk = pack_chunk(0, readings, math.inf, self.feeder.site.sniffer_ids, labels or {})
        self.backend.redis.xadd(get_replay_key(self.id, replay_id), {CHUNK_FIELD: chunk})
        self.worker.sync_inputs({replay_id}, set())
        self.step_worker()
        return replay_id

    def run_recomputations(self):
        """Archive the live input, and serve each request that waits only for its delay."""
        self.worker.save_checkpoints()
        update = recomputations.update().filter_by(site=self.site.key)
        for _ in range(10):
            self.execute(update.values(due=sa.func.now()))
            if not recompute_next_day(self.backend, self.site):
                return
        raise AssertionError("the requests repeat without end")

    def reprocess(self, start=0.0, end=2.0**33):
        with self.backend.database.begin() as connection:
            plan = request_reprocessing(connection, self.site, start, end)
        self.run_recomputations()
        return plan

    def execute(self, statement):
        with self.backend.database.begin() as connection:
            connection.execute(statement)

    def load_table(self, name, *column_names):
        """Return the site's rows in sorted order."""
        table = load_schema().tables[name]
        columns = table.c[column_names] if column_names else [c for c in table.c if c.key != "site"]
        query = sa.select(*columns).where(table.c.site == self.site.key).order_by(*columns)
        with self.backend.database.connect() as connection:
            return pl.read_database(query, connection, infer_schema_length=None)

    def load_figures(self):
        """Return every roll-up table, the positions and the totals."""
        figures = {name: self.load_table(name) for name in FIGURE_TABLES}
        figures["heat_rollups"] = pl.DataFrame(
            [
                (*key, *cell)
                for *key, cells in figures["heat_rollups"].iter_rows()
                for cell in np.frombuffer(cells, HEAT_CELL).tolist()
            ],
            orient="row",
        )
        figures["positions"] = self.load_table("positions", "time", "x", "y", "accuracy")
        figures["totals"] = self.load_table("totals", "positions", "passer_by_bursts")
        return figures


def assert_same_figures(figures, expected_figures):
    for name, expected in expected_figures.items():
        try:
            assert_frame_equal(figures[name], expected, rel_tol=1e-4, abs_tol=1e-3)
        except AssertionError as error:
            raise AssertionError(f"{name} differs: {figures[name]}\n{expected}") from error
