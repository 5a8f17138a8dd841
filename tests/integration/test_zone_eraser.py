"""A zone that becomes private loses its earlier positions."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import sqlalchemy as sa

from probetrack.analytics.zones.probabilities import get_zone_map
from probetrack.common.records import POSITION
from probetrack.store import events, zone_eraser
from probetrack.store.leases import leases, load_worker_leases
from probetrack.store.partitions import ensure_partitions
from probetrack.store.positions import Cursor, find_device_visits, load_page, positions
from probetrack.store.refined import late_readings, merge_refined_positions, refined
from probetrack.store.sites import save_site
from probetrack.store.zone_erasures import list_zone_erasures
from probetrack.worker.jobs import zone_erasure
from probetrack.worker.site_worker import SiteWorker
from tests.support.privacy import make_plan


def insert_row(connection, table, site, **values):
    defaults = {c.name: c.type.python_type() for c in table.c if c.name != "stored"}
    defaults |= {"site": site.key, "stored": sa.func.now()}
    connection.execute(table.insert().values(defaults | values))


def test_an_erasure_hides_at_once_and_resumes_after_each_batch(backend, site_id, monkeypatch):
    rows = np.zeros(40, POSITION)
    rows["time"], rows["x"] = np.arange(40) + 1_000, np.arange(40) / 2
    rows["y"], rows["accuracy"], rows["device"], rows["visit"] = 7, 2, 5, 9
    is_private = get_zone_map(make_plan()).is_possibly_private(rows)
    assert is_private[rows["x"] > 8].any()
    expected_times = rows["time"][~is_private].tolist()
    with backend.database.begin() as connection:
        ensure_partitions(connection, time.time())
        site = save_site(connection, site_id, make_plan(private=False))
        for row in rows:
            values = {name: row[name].item() for name in ("time", "visit", "x", "y", "accuracy")}
            values["floor"], is_first = "0", bool(row["x"] == 0)
            insert_row(connection, positions, site, device=5, opens=is_first, **values)
            # Refinement has moved the last position into the zone.
            values["x"] = 3 if row == rows[-1] else values["x"]
            insert_row(connection, refined, site, **values)
        insert_row(connection, late_readings, site)
        zone_events = [(1_000, None), (1_000, "clinic"), (1_001, "hall"), (1_039, "hall")]
        events.add_events(
            connection, site.key, [events.Event(t, "enter", z, 5, "a", 9) for t, z in zone_events]
        )
        events.save_device_zones(connection, site.key, {5: ["clinic", "hall"]})
        site = save_site(connection, site_id, make_plan())

    with backend.database.begin() as connection:
        page, _ = load_page(connection, site.key, Cursor(0), np.inf, 100)
        assert 0 < len(page) <= len(expected_times)
        assert set(page["time"]) <= set(expected_times)
        assert merge_refined_positions(connection, site.key, page)["x"].min() > 8
        served_events = events.load_events(connection, site, (0, np.inf), {}, None, 100)
        assert served_events["time", "zone"].rows() == [(1_039, "hall"), (1_000, None)]
        # Reverting the plan does not cancel the erasure.
        save_site(connection, site_id, make_plan(private=False))
        connection.execute(leases.insert().values(site=site.key, worker=site_id, epoch=1))
        holding = load_worker_leases(connection, site_id)[site.key]
    with ThreadPoolExecutor(1) as committer:
        SiteWorker(backend, holding, committer)
    monkeypatch.setattr(zone_eraser, "BATCH_ROW_COUNT", 7)
    monkeypatch.setattr(zone_erasure, "TIME_SLICE_S", 0)
    for _ in range(6):  # Each call erases one batch, and shares no memory with the previous one.
        with backend.database.connect() as connection:
            assert list_zone_erasures(connection, site.key)
        zone_erasure.erase_private_positions(backend, site)

    with backend.database.connect() as connection:

        def load_column(column):
            return sorted(connection.scalars(sa.select(column).filter_by(site=site.key)))

        [erasure] = list_zone_erasures(connection, site.key, include_finished=True)
        assert (erasure.finished, erasure.position_count) == (True, is_private.sum())
        assert load_column(positions.c.time) == expected_times
        assert load_column(refined.c.time) == expected_times[:-1]
        assert load_column(late_readings.c.time) == []
        assert load_column(events.events.c.time) == [1_000, 1_039]
        assert load_column(events.whereabouts.c.zones) == [["hall"]]
        assert find_device_visits(connection, site.key, [5]) == [9]
