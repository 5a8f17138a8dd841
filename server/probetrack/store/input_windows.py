"""Which runs supplied input to each five-minute window.

These rows last as long as the roll-ups, and so show which figures have lost their readings: a
window is complete only while the archive has as many blocks of it as were counted here.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.site.days import get_key_day_bounds
from probetrack.store.policy import declare_policy
from probetrack.store.reading_blocks import match_retained_blocks, reading_blocks
from probetrack.store.runs import LIVE
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import StoredSite

# The run of the roll-ups that were stored before this table existed.
UNKNOWN_RUN = ""

input_windows = sa.Table(
    "input_windows",
    metadata,
    define_site_column(),
    sa.Column("time", sa.BigInteger, primary_key=True),
    sa.Column("run", sa.Text, primary_key=True),
    # The times of the run's first and last reading or heartbeat in the window.
    sa.Column("first", sa.Double, nullable=False),
    sa.Column("last", sa.Double, nullable=False),
    # It also counts the blocks that the site's privacy settings did not allow to be stored.
    sa.Column("block_count", sa.Integer, nullable=False),
    # Summed over the window's runs, these are its part of the `totals` table.
    sa.Column("positions", sa.BigInteger, nullable=False),
    sa.Column("passer_by_bursts", sa.BigInteger, nullable=False),
    sa.Index(None, "site", "run", "time"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)
_COUNT_COLUMNS = ("block_count", "positions", "passer_by_bursts")


class WindowInput(NamedTuple):
    """An increment of one row of `input_windows`."""

    time: int
    first: float
    last: float
    block_count: int
    positions: int
    passer_by_bursts: int


class InputWindow(NamedTuple):
    time: int
    run_id: str
    first: float
    last: float
    is_complete: bool  # the archive has all of its blocks
    stored: float | None  # when its first retained block was stored


class InputDay(NamedTuple):
    """A key day, which is the unit of recomputation because no visit crosses its bounds."""

    start: float
    end: float
    windows: list[InputWindow]

    @property
    def is_complete(self) -> bool:
        return all(window.is_complete for window in self.windows)


def add_window_inputs(
    connection: sa.Connection, site_key: int, run_id: str, inputs: list[WindowInput]
) -> None:
    statement, columns = insert(input_windows), input_windows.c
    changes = {
        "first": sa.func.least(columns.first, statement.excluded.first),
        "last": sa.func.greatest(columns.last, statement.excluded.last),
        **{name: columns[name] + statement.excluded[name] for name in _COUNT_COLUMNS},
    }
    connection.execute(
        statement.on_conflict_do_update(input_windows.primary_key, set_=changes),
        [{"site": site_key, "run": run_id, **row._asdict()} for row in inputs],
    )


def load_windows(
    connection: sa.Connection, site: StoredSite, start: float, end: float
) -> list[InputWindow]:
    """Return the rows of the windows that start in [start, end), by time and run."""
    columns, blocks = input_windows.c, reading_blocks.c
    stored = sa.cast(sa.extract("epoch", sa.func.min(blocks.stored)), sa.Double)
    retained = (
        sa.select(blocks.time, blocks.run, sa.func.count().label("total"), stored.label("stored"))
        .where(match_retained_blocks(site), match_windows(blocks.time, start, end))
        .group_by(blocks.time, blocks.run)
        .subquery()
    )
    is_complete = sa.func.coalesce(retained.c.total, 0) >= columns.block_count
    query = (
        sa.select(*columns["time", "run", "first", "last"], is_complete, retained.c.stored)
        .outerjoin(retained, (retained.c.time == columns.time) & (retained.c.run == columns.run))
        .where(columns.site == site.key, match_windows(columns.time, start, end))
    )
    return [InputWindow._make(row) for row in connection.execute(query.order_by("time", "run"))]


def load_days(
    connection: sa.Connection, site: StoredSite, times: Iterable[float]
) -> list[InputDay]:
    """Return each key day that contains one of `times`, in order."""
    days: list[InputDay] = []
    for time in sorted(times):
        if not days or time >= days[-1].end:
            start, end = get_key_day_bounds(time, site.plan.day_schedule)
            days.append(InputDay(start, end, load_windows(connection, site, start, end)))
    return days


def list_window_times(
    connection: sa.Connection, site_key: int, *conditions: sa.ColumnElement[bool]
) -> list[int]:
    query = sa.select(input_windows.c.time).distinct().filter_by(site=site_key).where(*conditions)
    return sorted(connection.scalars(query))


def load_archived_watermark(connection: sa.Connection, site_key: int) -> float | None:
    """Return the time up to which the live run has archived its input."""
    query = sa.select(input_windows.c.last).filter_by(site=site_key, run=LIVE)
    watermark: float | None = connection.scalar(
        query.order_by(input_windows.c.time.desc()).limit(1)
    )
    return watermark


def replace_burst_counts(
    connection: sa.Connection,
    site_key: int,
    start: float,
    end: float,
    counts_by_window: Mapping[int, tuple[int, int]],
) -> tuple[int, int]:
    """Set the (positions, passer_by_bursts) of [start, end); return the change in their sums."""
    columns = input_windows.c
    in_range = (columns.site == site_key) & match_windows(columns.time, start, end)
    query = sa.select(*columns["time", "run", "positions", "passer_by_bursts"]).where(in_range)
    rows = connection.execute(query.with_for_update()).all()
    reset = input_windows.update().where(in_range).values(positions=0, passer_by_bursts=0)
    connection.execute(reset)
    inside_change = -sum(row.positions for row in rows)
    outside_change = -sum(row.passer_by_bursts for row in rows)
    for window, run_id in {row.time: row.run for row in rows}.items():
        inside_count, outside_count = counts_by_window.get(window, (0, 0))
        if inside_count or outside_count:
            update = input_windows.update().filter_by(site=site_key, time=window, run=run_id)
            connection.execute(
                update.values(positions=inside_count, passer_by_bursts=outside_count)
            )
            inside_change += inside_count
            outside_change += outside_count
    return inside_change, outside_change


def delete_inputs(
    connection: sa.Connection, site_key: int, start: float, end: float, run_id: str | None = None
) -> tuple[int, int]:
    """Delete the rows and blocks of [start, end); return their (positions, passer_by_bursts)."""
    key = {"site": site_key} if run_id is None else {"site": site_key, "run": run_id}
    blocks_deletion, windows_deletion = (
        table.delete().filter_by(**key).where(match_windows(table.c.time, start, end))
        for table in (reading_blocks, input_windows)
    )
    connection.execute(blocks_deletion)
    counts = input_windows.c["positions", "passer_by_bursts"]
    rows = connection.execute(windows_deletion.returning(*counts)).all()
    return sum(row.positions for row in rows), sum(row.passer_by_bursts for row in rows)


def match_windows(
    column: sa.ColumnElement[int], start: float, end: float
) -> sa.ColumnElement[bool]:
    """Return `start <= column < end` with integer bounds, which an index on `column` requires."""
    return column.between(math.ceil(start), math.ceil(end) - 1)
