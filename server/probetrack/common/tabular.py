"""Position records as the named, readable columns that CSV and JSON share."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from probetrack.common.identifiers import Labels
from probetrack.common.records import METHODS, NO_VISIT, Ints, PositionArray

COORDINATE_DECIMALS, ACCURACY_DECIMALS = 4, 2
POSITION_SCHEMA = pl.Schema(
    {
        "time": pl.Float64(),
        "device": pl.String(),
        "x": pl.Float64(),
        "y": pl.Float64(),
        "floor": pl.String(),
        "accuracy": pl.Float64(),
        "method": pl.String(),
        "visit": pl.String(),
    }
)


def build_position_table(
    positions: PositionArray, floor_ids: Sequence[str], labels: Labels
) -> pl.DataFrame:
    return pl.DataFrame(
        {
            "time": positions["time"],
            "device": format_device_names(positions["device"], labels),
            "x": positions["x"].round(COORDINATE_DECIMALS),
            "y": positions["y"].round(COORDINATE_DECIMALS),
            "floor": pl.Series(floor_ids, dtype=pl.String).gather(positions["floor"]),
            "accuracy": positions["accuracy"].astype(np.float64).round(ACCURACY_DECIMALS),
            "method": pl.Series(METHODS).gather(positions["method"]),
            "visit": format_visit_ids(positions["visit"]),
        }
    )


def format_device_names(devices: Ints, labels: Labels) -> pl.Series:
    names = _format_hexadecimal(devices, b"")
    if not labels:
        return names
    return pl.Series(
        [labels.get(device) for device in devices.tolist()], dtype=pl.String
    ).fill_null(names)


def format_visit_ids(visits: Ints) -> pl.Series:
    names, passer_by_indexes = _format_hexadecimal(visits, b"v"), np.flatnonzero(visits == NO_VISIT)
    return names.scatter(passer_by_indexes, None) if len(passer_by_indexes) else names


def _format_hexadecimal(numbers: Ints, prefix: bytes) -> pl.Series:
    digits = np.frombuffer(numbers.astype(">i8").tobytes().hex().encode(), "S16")
    return pl.Series(np.strings.add(prefix, digits), dtype=pl.Binary).cast(pl.String)
