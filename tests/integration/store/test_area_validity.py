"""The validity of a zone that is added while live tracking runs."""

import numpy as np
import pytest

from probetrack.analytics.areas import Area
from probetrack.analytics.periods import WINDOW_S
from probetrack.store.areas import extend_validity
from probetrack.store.rollup_queries import load_sums
from probetrack.store.rollups import SUM_COLUMNS, rollups, totals
from probetrack.store.sites import save_site
from tests.support.privacy import make_plan
from tests.support.rooms import ROOM

START = 6_000_000 * WINDOW_S


def test_a_new_zone_has_the_uptime_since_its_creation_until_it_is_recomputed(backend, site_id):
    def store_uptimes(uptimes_s):
        connection.execute(rollups.delete().filter_by(site=site.key))
        rows = [
            dict.fromkeys(SUM_COLUMNS, 0)
            | {"place": place, "time": START + index * WINDOW_S}
            | {"listened_s": uptime_s, "covered_s": uptime_s}
            for index, uptime_s in enumerate(uptimes_s)
            for place in ("site", "floor:0")
        ]
        connection.execute(rollups.insert().values(site=site.key, period=WINDOW_S), rows)

    def load_uptimes():
        bin_edges = START + WINDOW_S * np.arange(4)
        sums = load_sums(connection, site, [Area("0", "clinic")], bin_edges, WINDOW_S)
        return sums.values["listened_s"][0].tolist()

    with backend.database.connect() as connection:
        site = save_site(connection, site_id, ROOM)
        store_uptimes([300, 100])
        connection.execute(totals.insert().values(site=site.key, live_until=START + 400))
        site = save_site(connection, site_id, make_plan(private=False))
        assert load_uptimes() == [0, 0, 0]

        store_uptimes([300, 300, 50])
        assert load_uptimes() == pytest.approx([0, 200, 50])

        extend_validity(connection, site.key, site.plan, START, START + 2 * WINDOW_S)
        assert load_uptimes() == [300, 300, 50]
