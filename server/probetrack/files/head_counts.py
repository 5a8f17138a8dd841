"""Head count files: `time`, `people` and optionally `zone`."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from probetrack.common.errors import InputError
from probetrack.files.csv_table import (
    DEFAULT_OPTIONS,
    TableOptions,
    find_id_indexes,
    read_row_blocks,
)

MAX_PEOPLE = 10_000_000
MAX_HEAD_COUNTS = 50_000
MAX_TIMESTAMP_S = 2.0**33
# A smaller number is probably a time of day or a row number.
_MIN_TIMESTAMP_S = 100_000


def read_head_counts(
    path: Path, timezone: str, zone_ids: Sequence[str], options: TableOptions = DEFAULT_OPTIONS
) -> pl.DataFrame:
    """Return the columns `time`, `people`, `zone` (null for the whole site) and `line`."""
    tables = []
    for rows in read_row_blocks(
        path, ("time", "people"), ("zone",), options=options, allow_boot_times=False
    ):
        times = rows.parse_timestamps("time", timezone)
        people = rows.parse_numbers("people")
        rows.reject_rows(
            "time",
            (times < 0) | (times >= MAX_TIMESTAMP_S),
            f"is outside 0..{MAX_TIMESTAMP_S:.0f} Unix seconds",
        )
        rows.reject_rows("time", times < _MIN_TIMESTAMP_S, "has no date; give ISO 8601")
        people_text = rows.get_text("people")
        # Locales with semicolon separators or decimal commas use a point to group thousands.
        may_group_thousands = rows.separator == ";" or people_text.str.contains(",").any()
        ambiguous_mask = people_text.str.contains(r"^[1-9]\d{0,2}[.,]\d{3}$") & may_group_thousands
        rows.reject_rows(
            "people", ambiguous_mask, "is ambiguous; write it with no thousands separator"
        )
        rows.reject_rows(
            "people", (people < 0) | (people > MAX_PEOPLE), f"is not from 0 to {MAX_PEOPLE:,}"
        )
        zones = (
            rows.get_text("zone", optional=True) if "zone" in rows else pl.Series([""] * len(rows))
        )
        zone_indexes = find_id_indexes(zones, ["", *zone_ids])
        rows.reject_rows("zone", zone_indexes < 0, "is not a known zone")
        zones = pl.Series([None, *zone_ids], dtype=pl.String).gather(zone_indexes)
        columns = {"time": times, "people": people, "zone": zones, "line": rows.line_numbers}
        tables.append(pl.DataFrame(columns))
        if sum(map(len, tables)) > MAX_HEAD_COUNTS:
            raise InputError(f"{path}: more than the limit of {MAX_HEAD_COUNTS:,} head counts")
    if not tables:
        raise InputError(f"{path}: the file has no head counts")
    return pl.concat(tables)
