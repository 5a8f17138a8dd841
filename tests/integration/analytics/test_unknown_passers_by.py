"""Passers-by are null for the time in which a site had no calibrated model."""

import numpy as np
import pytest

from probetrack.analytics.aggregation.aggregator import RollupAggregator
from probetrack.analytics.metrics.privacy_policy import OPERATOR_POLICY, VIEWER_POLICY
from probetrack.analytics.periods import DAY_S, HOUR_S
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.application.analytics_reports import build_visit_report
from probetrack.calibration.fitting import fit_radio_model
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.store.rollup_writes import add_rollup_delta
from probetrack.store.sites import delete_site, save_site
from probetrack.track.pipeline import Pipeline
from tests.support.calibration_scenarios import make_grid_survey
from tests.support.rooms import ROOM, make_room_burst

MIDNIGHT = 1_700_002_800  # in the room's time zone


def aggregate_passers_by(start, *, is_calibrated):
    """Return the delta of one fixed address outside the room in each of 60 minutes."""
    model = (
        fit_radio_model(ROOM, make_grid_survey(), strategy="per-sniffer") if is_calibrated else None
    )
    context = build_tracking_context(ROOM, model)
    readings = np.concatenate([make_room_burst(start + 60 * i, i + 1, 5, 5) for i in range(60)])
    step = Pipeline(context).process_readings(readings, np.inf)
    step.positions["outside"] = True
    aggregator = RollupAggregator(
        ROOM, context.radio.usable, is_live=False, tracking_context=context
    )
    return aggregator.process_step(step)


@pytest.mark.parametrize("policy", [OPERATOR_POLICY, VIEWER_POLICY])
def test_passers_by_are_null_until_the_site_is_calibrated(backend, site_id, policy):
    with backend.database.begin() as connection:
        site = save_site(connection, site_id, ROOM)
        for day, is_calibrated in enumerate([False, True]):
            noon = MIDNIGHT + day * DAY_S + 12 * HOUR_S
            delta = aggregate_passers_by(noon, is_calibrated=is_calibrated)
            add_rollup_delta(connection, site, delta, is_live=False)
        query = AnalyticsQuery(connection, site, policy, start=MIDNIGHT, end=MIDNIGHT + 2 * DAY_S)
        table, summary = build_visit_report(query, "1d")
        delete_site(connection, site.key)

    assert table.select("passers_by", "capture_rate").row(0) == (None, None)
    assert table["passers_by"][1] >= 60
    assert (summary["total"]["passers_by"], summary["total"]["capture_rate"]) == (None, None)
