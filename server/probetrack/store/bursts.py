"""Stored positions, loaded with the bursts that they were computed from."""

from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from probetrack.common.records import (
    BURST,
    MEASUREMENT,
    METHODS,
    NO_SEQUENCE,
    POSITION,
    Bursts,
    Ints,
    PositionArray,
)
from probetrack.store.positions import STORED_MEASUREMENT, match_visits, positions
from probetrack.store.sites import StoredSite

_NUMERIC_COLUMNS = ("time", "device", "visit", "x", "y", "accuracy")


class PositionHistory(NamedTuple):
    """Parallel arrays, sorted by visit and time. A burst has only its time, device and readings."""

    positions: PositionArray
    bursts: Bursts
    stored_us: Ints  # when each row was stored, in Unix microseconds
    is_truncated: bool  # the limit was reached


def load_recent_history(
    connection: sa.Connection, site: StoredSite, since: float, limit: int
) -> PositionHistory:
    """Return the newest live positions with time >= `since`, excluding replayed ones."""
    is_recent = (positions.c.site == site.key) & (positions.c.time >= since) & ~positions.c.replayed
    return _load_history(connection, site, is_recent, positions.c.time.desc(), limit)


def load_visit_history(
    connection: sa.Connection,
    site: StoredSite,
    visits: list[int],
    start: float = 0,
    end: float = np.inf,
    limit: int | None = None,
) -> PositionHistory:
    """Return the visits' oldest positions in [start, end)."""
    is_in_range = (
        match_visits(site.key, visits) & (positions.c.time >= start) & (positions.c.time < end)
    )
    return _load_history(connection, site, is_in_range, positions.c.time.asc(), limit)


def _load_history(
    connection: sa.Connection,
    site: StoredSite,
    where: sa.ColumnElement[bool],
    order: sa.UnaryExpression[float],
    limit: int | None,
) -> PositionHistory:
    """Load the rows that match `where`, omitting floors and sniffers that the plan lacks."""
    floor_keys, sniffer_ids = site.plan.floor_keys, site.plan.sniffer_ids
    stored_us = sa.cast(sa.extract("epoch", positions.c.stored) * 1_000_000, sa.BigInteger)
    columns = [positions.c[name] for name in (*_NUMERIC_COLUMNS, "floor", "method", "readings")]
    query = sa.select(*columns, stored_us).where(where, positions.c.floor.in_(floor_keys))
    result_rows = connection.execute(query.order_by(order).limit(limit)).all()
    result_rows = sorted(result_rows, key=lambda row: (row.visit, row.time, row.device))
    *numeric_columns, floors, methods, readings, stored = (
        zip(*result_rows, strict=True) if result_rows else [()] * 10
    )

    rows = np.zeros(len(result_rows), POSITION)
    for name, values in zip(_NUMERIC_COLUMNS, numeric_columns, strict=True):
        rows[name] = values
    rows["floor"] = [floor_keys.index(floor) for floor in floors]
    rows["method"] = [METHODS.index(method) for method in methods]

    measurements = np.frombuffer(b"".join(readings), STORED_MEASUREMENT).astype(MEASUREMENT)
    measurement_counts = np.array(
        [len(value) // STORED_MEASUREMENT.itemsize for value in readings], np.int64
    )
    measurements["sniffer"] = site.to_plan_indexes(measurements["sniffer"])
    is_in_plan = measurements["sniffer"] >= 0
    measurements = measurements[is_in_plan]
    burst_indexes = np.repeat(np.arange(len(rows)), measurement_counts)[is_in_plan]

    bursts = np.zeros(len(rows), BURST)
    bursts["time"] = bursts["start"] = bursts["close"] = rows["time"]
    bursts["device"] = rows["device"]
    bursts["count"] = np.bincount(burst_indexes, minlength=len(rows))
    bursts["first"] = bursts["count"].cumsum() - bursts["count"]
    bursts["first_sequence"] = bursts["last_sequence"] = NO_SEQUENCE
    sort_keys = (
        burst_indexes * len(sniffer_ids) + measurements["sniffer"]
    )  # by burst, then by sniffer
    measurements = measurements.take(np.argsort(sort_keys, kind="stable"))
    has_measurements = bursts["count"] > 0
    return PositionHistory(
        rows[has_measurements],
        Bursts(bursts[has_measurements], measurements),
        np.array(stored, np.int64)[has_measurements],
        len(result_rows) == limit,
    )
