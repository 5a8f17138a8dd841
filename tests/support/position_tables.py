"""Read position CSV files for comparison."""

import polars as pl


def to_sorted_rows(table):
    return table.sort("time", "device").to_dicts()


def read_positions(source):
    return pl.read_csv(source, schema_overrides={"floor": pl.String, "device": pl.String})
