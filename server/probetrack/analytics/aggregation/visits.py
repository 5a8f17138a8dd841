"""Accumulate the visits that are observed from start to end, for dwell and flows.

Most addresses last one scan, and a chain of linked addresses can break at any scan, which would
truncate the visit. Only devices that keep their address are therefore measured.
"""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from probetrack.analytics.aggregation.presence import FIXTURE_S, STEADY_S
from probetrack.analytics.zones.membership import CROSSING, ZoneMembershipTracker
from probetrack.analytics.zones.probabilities import ZoneMap
from probetrack.common.identifiers import map_id_indexes
from probetrack.common.records import (
    Bools,
    CheckpointArrays,
    Floats,
    Ints,
    PositionArray,
    from_stored_fields,
    to_stored_fields,
)

# A randomised address is considered persistent after this many gaps between scans.
_MIN_RANDOMIZED_GAPS = 2
_SCAN_GAP_S = 2.0
# Shorter stays are excluded from dwell, because a phone that walks through a zone is seldom
# detected there. For a device that transmits more often, the limit is its gap between bursts.
MIN_STAY_S = 30.0
# After a longer gap, one position may be the only evidence of a stay. Its `accuracy` is scaled, so
# that the hysteresis of zone membership does not discard it.
_SPARSE_GAP_S, _SPARSE_ACCURACY_SCALE = 15.0, 0.5
# Fewer bursts than this on a floor may be floor classification errors.
_MIN_FLOOR_BURSTS = 2

# The totals of one visit on one floor.
_TOTAL = np.dtype(
    [
        ("visit", "<i8"),
        ("floor", "<i8"),
        ("first", "<f8"),
        ("last", "<f8"),
        ("bursts", "<f8"),
        ("gaps", "<f8"),
        ("steady_s", "<f8"),
        ("squared_gaps_s2", "<f8"),
        ("fixed_bursts", "<f8"),  # bursts with a manufacturer's address
        ("fixture_s", "<f8"),
    ]
)
# The checkpoint's name for each field that has another name in the code.
_STORED_TOTAL_FIELDS = {"squared_gaps_s2": "squares", "fixed_bursts": "fixed"}
_TOTAL_AGGREGATIONS = [
    pl.min("first"),
    pl.max("last"),
    pl.sum("bursts", "gaps", "steady_s", "squared_gaps_s2", "fixed_bursts", "fixture_s"),
]


class CompletedVisits(NamedTuple):
    """Visits that have ended. Each row has the `time` at which its visit began."""

    dwell: pl.DataFrame  # time, place (an index into `list_areas`), seconds
    moves: pl.DataFrame  # time, origin, target (indexes of zones; null is outside)


class VisitAccumulator:
    def __init__(self, zones: ZoneMap, floor_count: int) -> None:
        self._zone_ids, self._floor_count = zones.ids, floor_count
        self._membership = ZoneMembershipTracker(zones)
        self._totals = pl.DataFrame(np.zeros(0, _TOTAL))
        self._crossings = np.zeros(0, CROSSING)

    def add_positions(self, positions: PositionArray, randomized: Bools, values: Floats) -> None:
        """Accumulate `positions`, with their feature `values` (N, len(FEATURE_COLUMNS))."""
        steady_s, fixture_s = values[:, STEADY_S], values[:, FIXTURE_S]
        is_tracked = ~positions["outside"] & (~randomized | (steady_s > 0))
        if not is_tracked.any():
            return
        new_totals = np.zeros(len(positions), _TOTAL)
        new_totals["visit"], new_totals["floor"] = positions["visit"], positions["floor"]
        new_totals["first"] = positions["time"] - randomized * steady_s
        new_totals["last"] = positions["time"]
        new_totals["bursts"] = 1
        new_totals["gaps"] = steady_s > _SCAN_GAP_S
        new_totals["fixed_bursts"] = ~randomized
        new_totals["steady_s"] = steady_s
        new_totals["squared_gaps_s2"] = steady_s**2
        new_totals["fixture_s"] = fixture_s
        totals = pl.concat([self._totals, pl.DataFrame(new_totals[is_tracked])])
        self._totals = totals.group_by("visit", "floor").agg(_TOTAL_AGGREGATIONS)
        is_measured = is_tracked & (fixture_s == 0)
        positions, gaps_s = positions[is_measured], steady_s[is_measured]
        # A crossing is dated to the middle of the gap before the position that shows it.
        positions["time"] -= gaps_s / 2
        positions["accuracy"][gaps_s > _SPARSE_GAP_S] *= _SPARSE_ACCURACY_SCALE
        crossings = self._membership.process_positions(positions)
        self._crossings = np.concatenate([self._crossings, crossings])

    def end_visits(self, ended_visits: Ints) -> CompletedVisits | None:
        """Remove `ended_visits`, and return their dwell times and moves."""
        if not len(ended_visits):  # np.isin would still sort all open visits.
            return None
        ended_visits = ended_visits[np.isin(ended_visits, self._totals["visit"].to_numpy())]
        if not len(ended_visits):
            return None
        has_ended = pl.col("visit").is_in(pl.Series(ended_visits).implode())
        totals, self._totals = self._totals.filter(has_ended), self._totals.filter(~has_ended)
        is_ended_crossing = np.isin(self._crossings["visit"], ended_visits)
        final_exits = self._membership.end_visits(ended_visits)
        final_exits["time"] = np.inf  # It is limited to the visit's last scan below.
        crossings = np.concatenate([self._crossings[is_ended_crossing], final_exits])
        self._crossings = self._crossings[~is_ended_crossing]

        visits = _summarize_visits(totals)
        stays = pl.DataFrame(crossings).filter(~pl.col("entered"))
        stays = stays.join(
            visits.select("visit", "last", "unobserved_s", visit_start="time"), "visit"
        ).with_columns(pl.col("time").clip(upper_bound="last"))
        on_floors = totals.join(visits, "visit", suffix="_all").filter(
            (pl.col("bursts") >= _MIN_FLOOR_BURSTS) & (pl.col("steady_s") > 0)
        )
        # A visit's final stay continues after its last scan.
        unobserved_s = (pl.col("time") >= pl.col("last")) * pl.col("unobserved_s") / 2
        dwell = [
            visits.select("time", place=0, seconds="seconds"),
            on_floors.select(
                "time",
                place=1 + pl.col("floor"),
                seconds=pl.col("seconds") * pl.col("steady_s") / pl.col("steady_s_all"),
            ),
            stays.group_by("visit", "zone", "visit_start", "unobserved_s")
            .agg(seconds=(pl.col("time") - pl.col("since") + unobserved_s).sum())
            .filter(pl.col("seconds") >= pl.col("unobserved_s").clip(upper_bound=MIN_STAY_S))
            .select(
                time="visit_start", place=1 + self._floor_count + pl.col("zone"), seconds="seconds"
            ),
        ]
        return CompletedVisits(pl.concat(dwell, how="vertical_relaxed"), _list_moves(stays))

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        totals = to_stored_fields(self._totals.to_numpy(structured=True), _STORED_TOTAL_FIELDS)
        return {
            "totals": totals,
            "crossings": self._crossings,
            **self._membership.create_checkpoint(),
        }

    def restore_checkpoint(self, saved: CheckpointArrays, floor_index_map: Ints) -> None:
        """`floor_index_map` has the current index of each checkpointed floor, or -1."""
        self._membership.restore_checkpoint(saved)
        totals = from_stored_fields(saved["totals"], _STORED_TOTAL_FIELDS).copy()
        crossings = saved["crossings"].copy()
        totals["floor"] = floor_index_map[totals["floor"]].clip(0)
        zone_index_map = map_id_indexes(saved["zone_ids"].tolist(), self._zone_ids)
        crossings["zone"] = zone_index_map[crossings["zone"]]
        self._totals, self._crossings = pl.DataFrame(totals), crossings[crossings["zone"] >= 0]


def _summarize_visits(totals: pl.DataFrame) -> pl.DataFrame:
    span_s, steady_s = pl.col("last") - pl.col("first"), pl.col("steady_s")
    # Estimates the time before the first scan plus the time after the last as the length-biased
    # mean gap, sum(gap**2) / sum(gap) (the inspection paradox).
    unobserved_s = pl.col("squared_gaps_s2") / steady_s
    return (
        totals.group_by("visit")
        .agg(_TOTAL_AGGREGATIONS)
        .filter(
            pl.col("fixture_s") == 0,
            steady_s > 0,
            (pl.col("fixed_bursts") > 0) | (pl.col("gaps") >= _MIN_RANDOMIZED_GAPS),
        )
        .select(
            "visit",
            "last",
            steady_s,
            time="first",
            unobserved_s=unobserved_s,
            seconds=span_s + unobserved_s,
        )
    )


def _list_moves(stays: pl.DataFrame) -> pl.DataFrame:
    """Return a move into each stay from the previous one, and from the last stay to outside."""
    zone = pl.col("zone")
    stays = stays.sort("visit", "since", "zone").with_columns(origin=zone.shift().over("visit"))
    entries = stays.filter(zone.ne_missing(pl.col("origin")))
    exits = stays.unique("visit", keep="last")
    return pl.concat(
        [
            entries.select(time="visit_start", origin="origin", target=zone),
            exits.select(time="visit_start", origin=zone, target=pl.lit(None, pl.Int32)),
        ]
    )
