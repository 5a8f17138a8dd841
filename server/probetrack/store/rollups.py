"""The roll-up tables: sums by area and period. They identify no device or visit, and never expire.

`rollup_writes` is their write side and `rollup_queries` their read side.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from probetrack.analytics.aggregation.aggregator import SUM_COLUMNS
from probetrack.analytics.periods import DAY_S, HOUR_S, WEEK_S, WINDOW_S
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, metadata

# Longest first. Only `rollups` has five-minute windows as well.
CALENDAR_PERIODS = [WEEK_S, DAY_S, HOUR_S]
UPTIME_COLUMNS = ("listened_s", "covered_s")


def list_sum_periods(max_period_s: int) -> list[int]:
    """Return the periods in `rollups` that are at most `max_period_s`, longest first."""
    return [period for period in (*CALENDAR_PERIODS, WINDOW_S) if period <= max_period_s]


def _define_table(name: str, keys: Sequence[sa.Column[Any]], *values: sa.Column[Any]) -> sa.Table:
    period = sa.Column("period", sa.Integer, primary_key=True)
    return sa.Table(
        name,
        metadata,
        define_site_column(),
        period,
        *keys,
        *values,
        info=declare_policy(erase_by=[], retention=[], in_backup=True),
    )


def _define_key(name: str, column_type: type[sa.types.TypeEngine[Any]] = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, column_type, primary_key=True)


rollups = _define_table(
    "rollups",
    [_define_key("place"), _define_key("time", sa.BigInteger)],
    *(sa.Column(name, sa.Double, nullable=False) for name in SUM_COLUMNS),
)
dwell_rollups = _define_table(
    "dwell_rollups",
    [_define_key("place"), _define_key("time", sa.BigInteger), _define_key("bin", sa.SmallInteger)],
    sa.Column("visits", sa.Integer, nullable=False),
)
flow_rollups = _define_table(
    "flow_rollups",
    [_define_key("time", sa.BigInteger), _define_key("from_zone"), _define_key("to_zone")],
    sa.Column("moves", sa.Integer, nullable=False),
)
heat_rollups = _define_table(
    "heat_rollups",
    [_define_key("floor"), _define_key("time", sa.BigInteger)],
    sa.Column("cells", sa.LargeBinary, nullable=False),  # the bytes of a HEAT_CELL array
)

totals = sa.Table(
    "totals",
    metadata,
    define_site_column(),
    # Committed with each step's positions, so the two always agree.
    sa.Column("positions", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("passer_by_bursts", sa.BigInteger, nullable=False, server_default="0"),
    # The latest time in the roll-ups, from live sniffers and from replays.
    sa.Column("live_until", sa.Double),
    sa.Column("live_updated", Timestamp),
    sa.Column("replayed_until", sa.Double),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)
