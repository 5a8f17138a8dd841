"""Aggregate pipeline steps into roll-up deltas, which identify no device or visit."""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from probetrack.analytics.aggregation.classifier import DeviceClassifier
from probetrack.analytics.aggregation.ledger import ContributionLedger
from probetrack.analytics.aggregation.passers_by import PasserByEstimator
from probetrack.analytics.aggregation.presence import (
    FEATURE_COLUMNS,
    PresenceEstimator,
    PresenceFeatures,
)
from probetrack.analytics.aggregation.uptime import QUALITY_COLUMNS, UptimeLedger
from probetrack.analytics.aggregation.visits import CompletedVisits, VisitAccumulator
from probetrack.analytics.area_keys import AreaMapping, get_stored_key
from probetrack.analytics.areas import list_areas
from probetrack.analytics.categories import DeviceCategories
from probetrack.analytics.metrics.dwell import compute_dwell_bins
from probetrack.analytics.metrics.heat import compute_cell_size_m
from probetrack.analytics.occupancy_model import compute_phone_seconds
from probetrack.analytics.periods import WINDOW_S, floor_to_window
from probetrack.analytics.zones.probabilities import get_zone_map
from probetrack.common.identifiers import map_id_indexes
from probetrack.common.records import (
    BURST,
    NO_VISIT,
    POSITION,
    Bools,
    BurstArray,
    CheckpointArrays,
    Ints,
    PositionArray,
)
from probetrack.radio.tracking_context import TrackingContext
from probetrack.site.plan import Site
from probetrack.track.pipeline import Step

# The roll-up columns, for each area and period.
SUM_COLUMNS = (
    *FEATURE_COLUMNS,
    "peak_s",
    "listened_s",
    "covered_s",
    "visits",
    "visit_s",
    *QUALITY_COLUMNS,
)
# Steps are buffered and processed in batches, which costs an idle site far less CPU time.
BUSY_FLUSH_INTERVAL_S, IDLE_FLUSH_INTERVAL_S, HEAT_FLUSH_INTERVAL_S = 5.0, 20.0, 30.0
_MAX_PENDING_ROWS = 50_000
# Scales `accuracy` for zone counts. Positions are already scattered by their errors, so using the
# full uncertainty would blur twice and move people from busy zones to quiet ones.
_ACCURACY_SCALE = 1 / 3
# Sums of multiples of a power of two have no rounding error, so a correction leaves exactly zero.
_SUM_RESOLUTION = 2.0**-20

_PENDING_HEAT_CELL = np.dtype(
    [("time", "<i8"), ("floor", "<i8"), ("x", "<f8"), ("y", "<f8"), ("seconds", "<f8")]
)
_WINDOW_START = (pl.col("time") // WINDOW_S * WINDOW_S).cast(pl.Int64)


class RollupDelta(NamedTuple):
    """Each `time` is the start of a five-minute window. An empty table is None.

    Floors and zones are identified by their stored keys.
    """

    latest_online_time: float  # the latest time at which a sniffer is known to have been online
    sums: pl.DataFrame  # time, place (an area key), SUM_COLUMNS
    dwell: pl.DataFrame | None  # time, place, bin, visits
    flows: pl.DataFrame | None  # time, from_zone, to_zone ("" is outside), moves
    heat: pl.DataFrame | None  # time, floor, x, y, seconds


class RollupAggregator:
    """The output depends only on the steps, so reprocessing them gives the same deltas."""

    def __init__(
        self,
        site: Site,
        usable: Bools,
        *,
        is_live: bool,
        categories: DeviceCategories = frozendict(),
        tracking_context: TrackingContext | None = None,
    ) -> None:
        """`usable` (S,) is False for a sniffer that tracking cannot use."""
        self._site, self._zones = site, get_zone_map(site)
        self._area_keys = pl.Series([area.key for area in list_areas(site)])
        self._to_keys = AreaMapping.to_keys(site)
        self._uptime = UptimeLedger(
            site, usable, is_live=is_live, tracking_context=tracking_context
        )
        self._presence = PresenceEstimator(site.day_schedule, site.tracking.visit_timeout_s)
        self._classifier = DeviceClassifier(categories, site.tracking.visit_timeout_s)
        self._ledger = ContributionLedger([get_stored_key(site, area) for area in list_areas(site)])
        self._passers_by = PasserByEstimator(site)
        self._visits = VisitAccumulator(self._zones, len(site.floors))
        self._pending = [(np.zeros(0, POSITION), np.zeros(0, BURST))]
        self._pending_row_count = 0
        self._heat = pl.DataFrame(np.zeros(0, _PENDING_HEAT_CELL))
        self._last_flush_time = self._last_heat_flush_time = -math.inf

    def process_step(self, step: Step) -> RollupDelta | None:
        if len(step.positions):
            self._pending.append((step.positions, step.bursts.rows))
            self._pending_row_count += len(step.positions)
        if step.watermark <= 0:  # No sniffer has reported yet.
            return None
        self._uptime.add_step(step)
        interval_s = BUSY_FLUSH_INTERVAL_S if self._pending_row_count else IDLE_FLUSH_INTERVAL_S
        if (
            step.watermark < self._last_flush_time + interval_s
            and self._pending_row_count < _MAX_PENDING_ROWS
        ):
            return None
        return self._translate_to_keys(self._flush_pending(step.watermark))

    def _translate_to_keys(self, delta: RollupDelta) -> RollupDelta:
        tables: dict[str, Any] = {
            name: self._to_keys.translate_table(value)
            for name, value in delta._asdict().items()
            if isinstance(value, pl.DataFrame)
        }
        return delta._replace(**tables)

    def _flush_pending(self, watermark: float) -> RollupDelta:
        """Process the pending steps and return their delta."""
        positions, bursts = self._concatenate_pending()
        features = self._presence.extract_features(positions, bursts, watermark)
        features, discarded_visits, owners, changes = self._classifier.classify_devices(
            features, watermark
        )
        features = self._passers_by.estimate_passers_by(features, bursts, watermark)
        burst_rows = np.flatnonzero(features.positions["visit"][: len(positions)] != NO_VISIT)
        self._visits.add_positions(
            features.positions[burst_rows],
            bursts["randomized"][burst_rows],
            features.values[burst_rows],
        )
        self._visits.end_visits(discarded_visits)
        sums = [self._uptime.report_changes()]
        if len(features.positions):
            area_sums, cells = self._distribute_features(features), self._list_heat_cells(features)
            self._ledger.sums.add_rows(area_sums, owners)
            self._ledger.heat.add_rows(cells, owners)
            sums.append(area_sums.drop("row"))
            self._add_heat(cells.drop("row"))
        if (corrections := self._ledger.apply_changes(changes, watermark)) is not None:
            sums.append(corrections.sums)
            self._add_heat(corrections.heat)
        dwell = flows = heat = None
        if (finished := self._visits.end_visits(features.ended_visits)) is not None:
            sums.append(
                finished.dwell.select(_WINDOW_START, "place", visits=1.0, visit_s="seconds")
            )
            dwell, flows = self._count_dwell_and_flows(finished)
        if len(self._heat) and watermark >= self._last_heat_flush_time + HEAT_FLUSH_INTERVAL_S:
            floors = pl.Series(self._site.floor_ids).gather(self._heat["floor"])
            heat, self._heat = self._heat.with_columns(floor=floors), self._heat.clear()
            self._last_heat_flush_time = watermark
        del self._pending[1:]
        self._pending_row_count, self._last_flush_time = 0, watermark
        table = pl.concat(sums, how="diagonal_relaxed").group_by("time", "place").sum()
        missing_columns = {name: 0.0 for name in SUM_COLUMNS if name not in table.columns}
        table = (
            self._resolve_area_keys(table)
            .with_columns(**missing_columns)
            .select("time", "place", *SUM_COLUMNS)
        )
        return RollupDelta(self._uptime.latest_time, table, dwell, flows, heat)

    def _concatenate_pending(self) -> tuple[PositionArray, BurstArray]:
        positions, bursts = zip(*self._pending, strict=True)
        # Without a dtype numpy may repack the fields, and kernels would compile once more.
        return np.concatenate(positions, dtype=POSITION), np.concatenate(bursts, dtype=BURST)

    def _distribute_features(self, features: PresenceFeatures) -> pl.DataFrame:
        """Return one row of features per position and area, weighted by membership probability.

        `place` is an index into `list_areas`: the site, then the floors, then the zones. `row`
        is an index into `features`.
        """
        has_features = features.values.any(axis=1)
        positions, values = features.positions[has_features], features.values[has_features]
        positions["accuracy"] *= _ACCURACY_SCALE
        inside = np.flatnonzero(~positions["outside"])
        memberships = self._zones.compute_probabilities(positions)
        rows = np.concatenate([np.arange(len(positions)), inside, memberships.row])
        first_zone_index = 1 + len(self._site.floors)
        area_indexes = [
            np.zeros(len(positions), int),
            1 + positions["floor"][inside],
            first_zone_index + memberships.zone,
        ]
        probabilities = np.append(np.ones(len(positions) + len(inside)), memberships.probability)
        values_with_peak = np.column_stack([values, compute_phone_seconds(values)])
        weighted_values = values_with_peak[rows] * probabilities[:, None]
        weighted_values = np.round(weighted_values / _SUM_RESOLUTION) * _SUM_RESOLUTION
        return pl.DataFrame(
            weighted_values, [*FEATURE_COLUMNS, "peak_s"], orient="row"
        ).with_columns(
            time=floor_to_window(positions["time"])[rows],
            place=np.concatenate(area_indexes),
            row=np.flatnonzero(has_features)[rows],
        )

    def _list_heat_cells(self, features: PresenceFeatures) -> pl.DataFrame:
        """Return the cell of each public position, and its `row` in `features`."""
        seconds = compute_phone_seconds(features.values)
        rows = np.flatnonzero(seconds)
        positions, seconds = features.positions[rows], seconds[rows]
        cells, cell_m = (
            np.zeros(len(positions), _PENDING_HEAT_CELL),
            compute_cell_size_m(self._site),
        )
        cells["time"], cells["floor"] = floor_to_window(positions["time"]), positions["floor"]
        cells["x"], cells["y"] = ((positions[axis] // cell_m + 0.5) * cell_m for axis in "xy")
        cells["seconds"] = seconds
        is_public = ~self._zones.is_possibly_private(positions)
        return pl.DataFrame(cells[is_public]).with_columns(row=rows[is_public])

    def _add_heat(self, cells: pl.DataFrame) -> None:
        self._heat = pl.concat([self._heat, cells]).group_by("time", "floor", "x", "y").sum()

    def _count_dwell_and_flows(
        self, finished: CompletedVisits
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        bins = compute_dwell_bins(finished.dwell["seconds"].to_numpy())
        dwell = (
            finished.dwell.with_columns(bin=bins)
            .group_by(_WINDOW_START, "place", "bin")
            .len("visits")
        )
        zone_ids = pl.Series(self._zones.ids, dtype=pl.String)
        moves = finished.moves.with_columns(
            from_zone=zone_ids.gather(finished.moves["origin"]).fill_null(""),
            to_zone=zone_ids.gather(finished.moves["target"]).fill_null(""),
        )
        flows = moves.group_by(_WINDOW_START, "from_zone", "to_zone").len("moves")
        return self._resolve_area_keys(dwell), flows

    def _resolve_area_keys(self, table: pl.DataFrame) -> pl.DataFrame:
        return table.with_columns(place=self._area_keys.gather(table["place"]))

    def erase_devices(self, devices: Ints) -> None:
        """Erase the state of `devices`. Their open visits are discarded without being measured."""
        positions, bursts = self._concatenate_pending()
        is_retained = ~np.isin(positions["device"], devices)
        self._pending[1:] = [(positions[is_retained], bursts[is_retained])]
        self._pending_row_count = int(is_retained.sum())
        open_visits = self._presence.erase_devices(devices)
        attendances, visits = self._classifier.erase_devices(devices, open_visits)
        self._ledger.erase_attendances(attendances)
        self._visits.end_visits(visits)

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        positions, bursts = self._concatenate_pending()
        return {
            "positions": positions,
            "bursts": bursts,
            "floors": np.array(self._site.floor_keys),
            "moments": np.array(
                [self._uptime.latest_time, self._last_flush_time, self._last_heat_flush_time]
            ),
            "heat": self._heat.to_numpy(structured=True),
            **self._uptime.create_checkpoint(),
            **self._presence.create_checkpoint(),
            **self._classifier.create_checkpoint(),
            **self._ledger.create_checkpoint(),
            **self._passers_by.create_checkpoint(),
            **self._visits.create_checkpoint(),
            "zone_ids": np.array(self._site.zone_keys, np.str_),
        }

    def restore_checkpoint(self, saved: CheckpointArrays) -> list[str]:
        """Restore a checkpoint of possibly other floors and zones, and describe what is dropped."""
        to_ids = AreaMapping.to_ids(self._site)
        saved_floor_ids = [to_ids.floors.get(key, key) for key in saved["floors"].tolist()]
        saved_zone_ids = [to_ids.zones.get(key, key) for key in saved["zone_ids"].tolist()]
        saved = {**saved, "zone_ids": np.array(saved_zone_ids, np.str_)}
        floor_index_map = map_id_indexes(saved_floor_ids, self._site.floor_ids)
        self._presence.restore_checkpoint(saved, floor_index_map)
        self._classifier.restore_checkpoint(saved)
        self._ledger.restore_checkpoint(saved, floor_index_map)
        self._passers_by.restore_checkpoint(saved)
        self._visits.restore_checkpoint(saved, floor_index_map)
        times = saved["moments"].tolist()
        latest_time, self._last_flush_time, self._last_heat_flush_time = times
        self._uptime.restore_checkpoint(saved, latest_time)
        positions, heat = saved["positions"].copy(), saved["heat"].copy()
        self._pending.append((positions, saved["bursts"]))
        positions["floor"] = floor_index_map[positions["floor"]].clip(0)
        heat["floor"] = floor_index_map[heat["floor"]]
        self._pending_row_count = len(positions)
        self._heat = pl.DataFrame(heat[heat["floor"] >= 0])
        discarded = []
        if removed := sorted(set(saved_floor_ids) - set(self._site.floor_ids)):
            discarded.append(f"the pending heat of floors {removed}, because they were removed")
        if removed := sorted(set(saved["zone_ids"].tolist()) - set(get_zone_map(self._site).ids)):
            discarded.append(f"the open stays in zones {removed}, because they were removed")
        return discarded
