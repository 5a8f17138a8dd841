"""Merge readings that arrived after the watermark into their bursts, for refinement."""

import numpy as np
import polars as pl

from probetrack.common.records import MEASUREMENT, Bursts, ReadingArray
from probetrack.locate.vectors import select_measurements
from probetrack.track.bursts import MAX_BURST_S


def merge_late_readings(bursts: Bursts, late_readings: ReadingArray) -> Bursts:
    """Add each late reading to its device's burst that is nearest in time, within MAX_BURST_S."""
    if not len(late_readings):
        return bursts
    measurement_counts = bursts.rows["count"]
    burst_index = np.repeat(np.arange(len(measurement_counts)), measurement_counts)
    measurements = select_measurements(bursts.rows, bursts.measurements)
    on_time = pl.DataFrame(measurements).with_columns(burst=burst_index)
    burst_times = pl.DataFrame(bursts.rows[["time", "device"]]).with_columns(
        burst=np.arange(len(measurement_counts))
    )
    matched_readings = (
        pl.DataFrame(late_readings[["time", "device", "rssi", "sniffer", "frequency"]])
        .sort("time")
        .join_asof(
            burst_times.sort("time"),
            on="time",
            by="device",
            strategy="nearest",
            tolerance=MAX_BURST_S,
            check_sortedness=False,
        )
        .drop_nulls("burst")
        .with_columns(readings=pl.lit(1, pl.UInt16))
    )
    weight = pl.col("readings").cast(pl.Float64)
    merged = (
        pl.concat([on_time, matched_readings.select(on_time.columns)])
        .group_by("burst", "sniffer")
        .agg(
            rssi=(pl.col("rssi") * weight).sum() / weight.sum(),
            readings=weight.sum().clip(upper_bound=65_535),
            frequency=pl.col("frequency").max(),
        )
        .sort("burst", "sniffer")
    )
    rows = bursts.rows.copy()
    rows["count"] = np.bincount(merged["burst"], minlength=len(rows))
    rows["first"] = rows["count"].cumsum() - rows["count"]
    return Bursts(
        rows, merged.select(MEASUREMENT.names).to_numpy(structured=True).astype(MEASUREMENT)
    )
