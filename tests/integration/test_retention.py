import time

import numpy as np
import pytest
import sqlalchemy as sa

from probetrack.site.days import get_key_day_bounds
from probetrack.site.privacy import DAY_S, Privacy
from probetrack.store.keys import ensure_day_keys, site_keys
from probetrack.store.partitions import ensure_partitions
from probetrack.store.positions import Cursor, load_page, positions
from probetrack.store.sites import save_site
from probetrack.worker.jobs.retention import enforce_retention
from tests.support.rooms import ROOM


@pytest.mark.parametrize(
    ("profile", "expected_ages_days"),
    [("standard", [0.5, 2, 28.9]), ("short", [0.5]), ("count-only", [])],
)
def test_retention_drops_rows_and_keys(backend, site_id, profile, expected_ages_days):
    now = time.time()
    default_values = {c.name: c.type.python_type() for c in positions.c if c.name != "stored"}
    with backend.database.begin() as connection:
        plan = ROOM.model_copy(update={"privacy": Privacy(profile=profile)})
        site = save_site(connection, site_id, plan)
        ensure_day_keys(connection, site, now - 2 * DAY_S)
        for days in (0.5, 2, 28.9, 30.01, 45):
            ensure_partitions(connection, now - days * DAY_S)
            stored = sa.func.to_timestamp(now - days * DAY_S)
            connection.execute(
                positions.insert().values(
                    default_values | {"site": site.key, "x": days, "stored": stored}
                )
            )

    with backend.database.connect() as connection:
        served, _ = load_page(connection, site.key, Cursor(0), np.inf, 100)
    enforce_retention(backend, site, now)

    assert sorted(served["x"]) == expected_ages_days
    with backend.database.connect() as connection:
        assert (
            sorted(connection.scalars(sa.select(positions.c.x).filter_by(site=site.key)))
            == expected_ages_days
        )
        starts = connection.scalars(sa.select(site_keys.c.start).filter_by(site=site.key)).all()
    assert min(starts) == get_key_day_bounds(now, ROOM.day_schedule)[0]
