"""Report passers-by as unknown where too few scans can be located outside.

The default radio model cannot tell a wall's loss from a weak phone, so its counts are arbitrary.
"""

import numpy as np
import polars as pl

from probetrack.analytics.aggregation.aggregator import SUM_COLUMNS
from probetrack.analytics.areas import WHOLE_SITE
from probetrack.analytics.periods import HOUR_S, WINDOW_S
from probetrack.application.analytics_query import AnalyticsQuery
from probetrack.common.records import Ints
from probetrack.store.rollup_queries import load_sums

# The uncalibrated fraction of an interval's uptime up to which its count is reported.
_MAX_UNCALIBRATED_FRACTION = 0.1
# Few sniffers reach the street. With half of them down, simulated counts were 12 to 97% too low.
_MIN_ONLINE_FRACTION = 0.6
_SKIPPED_COLUMNS = set(SUM_COLUMNS) - {"listened_s", "covered_s", "uncalibrated_s"}


def mask_unknown_passers_by(
    query: AnalyticsQuery, table: pl.DataFrame, bin_edges: Ints
) -> pl.DataFrame:
    """Return the visit `table`, which has a row per area and interval, with nulls where unknown."""
    period_s = HOUR_S if (np.diff(bin_edges) >= HOUR_S).all() else WINDOW_S
    values = load_sums(
        query.connection, query.site, [WHOLE_SITE], bin_edges, period_s, _SKIPPED_COLUMNS
    ).values
    is_known = values["uncalibrated_s"] <= _MAX_UNCALIBRATED_FRACTION * values["listened_s"]
    is_known &= values["covered_s"] >= _MIN_ONLINE_FRACTION * values["listened_s"]
    is_known_row = pl.Series(np.resize(is_known, len(table)))
    return table.with_columns(pl.when(is_known_row).then(pl.col("passers_by", "capture_rate")))
