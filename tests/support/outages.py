"""Simulated venues in which sniffers fail, tracked and aggregated with no services."""

import numpy as np
import polars as pl

from probetrack.analytics.aggregation.aggregator import SUM_COLUMNS, RollupAggregator
from probetrack.analytics.areas import list_areas
from probetrack.analytics.metrics.area_metrics import RollupSums
from probetrack.analytics.periods import WINDOW_S
from probetrack.simulate.truth import COUNT_INTERVAL_S
from probetrack.store.rollups import UPTIME_COLUMNS
from probetrack.track.pipeline import Pipeline


def remove_readings(readings, sniffer_indexes, start, end=np.inf):
    """Return `readings` without those of `sniffer_indexes` in [start, end)."""
    is_in_outage = (start <= readings["time"]) & (readings["time"] < end)
    return readings[~(is_in_outage & np.isin(readings["sniffer"], sniffer_indexes))]


def aggregate_recording(context, readings):
    """Return the roll-up deltas of a replay of `readings`."""
    aggregator = RollupAggregator(
        context.site, context.radio.usable, is_live=False, tracking_context=context
    )
    return [aggregator.process_step(step) for step in Pipeline(context).process_recording(readings)]


def sum_windows(site, deltas, start, end):
    """Return the sums of every area in each five-minute window of [start, end)."""
    table = pl.concat(delta.sums for delta in deltas if delta is not None)
    table = table.filter(pl.col("time").is_between(start, end, closed="left"))
    areas, window_count = list_areas(site), int(end - start) // WINDOW_S
    index_by_key = {area.key: index for index, area in enumerate(areas)}
    area_indexes = [index_by_key[key] for key in table["place"]]
    window_indexes = (table["time"].to_numpy() - int(start)) // WINDOW_S
    values = {name: np.zeros((len(areas), window_count)) for name in SUM_COLUMNS}
    for name, column in values.items():
        np.add.at(column, (area_indexes, window_indexes), table[name].to_numpy())
    uptime_indexes = [areas.index(area.uptime_area) for area in areas]
    values |= {name: values[name][uptime_indexes] for name in UPTIME_COLUMNS}
    return RollupSums(areas, np.full(window_count, WINDOW_S), values)


def compute_true_occupancy(truth):
    """Return the mean number of people in each area and window, in the order of `list_areas`."""
    site_counts = truth.floor_counts.sum(axis=1, keepdims=True)
    counts = np.hstack([site_counts, truth.floor_counts, truth.zone_counts])
    return counts.reshape(-1, int(WINDOW_S / COUNT_INTERVAL_S), counts.shape[1]).mean(axis=1).T
