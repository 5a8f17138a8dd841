"""The privacy policies, which determine what viewers and operators are shown.

`PrivacyPolicy` itself is the viewer's policy, so a rule that is added to it applies to everyone
until `_OperatorPolicy` overrides it. Exact values require `OPERATOR_POLICY`, which is never a
parameter's default.
"""

from collections.abc import Collection, Sequence
from typing import override

import numpy as np
import polars as pl
from pydantic import BaseModel

from probetrack.analytics.metrics import rounded_totals, suppression
from probetrack.analytics.metrics.area_metrics import MIN_DISCLOSED_COUNT, RollupSums
from probetrack.analytics.metrics.footfall_series import FootfallSeries
from probetrack.analytics.occupancy_model import SiteOccupancyModels
from probetrack.analytics.periods import DAY_S, HOUR_S, WINDOW_S
from probetrack.common.records import Floats, Ints


class PrivacyPolicy:
    """Rounds stored sums, suppresses counts under MIN_DISCLOSED_COUNT and shows no device."""

    # Whether single devices may be shown: their positions, names and events.
    shows_devices = False
    # Whether unrounded counts and times may be shown.
    shows_exact_values = False
    # The resolution of dwell, flows and heat. Rounding would remove most of one hour's visits.
    journey_period_s = DAY_S
    # The range of a visit report is expanded to whole periods of this length.
    visit_period_s = HOUR_S
    count_step = MIN_DISCLOSED_COUNT
    min_heat_cell_minutes = MIN_DISCLOSED_COUNT

    def round_sums(self, sums: RollupSums, models: SiteOccupancyModels) -> RollupSums:
        """Round `sums`, each of whose intervals must be one stored period."""
        return suppression.round_sums(sums, models)

    def round_histograms(self, histograms: Floats) -> Floats:
        """Round dwell histograms (N, DWELL_BIN_COUNT), each of one area and stored period."""
        return suppression.round_histograms(histograms)

    def sum_period_counts(self, counts: Floats, period_count: int) -> int | None:
        """Sum `counts` of `period_count` stored periods. None if the suppressed ones matter."""
        rounded_counts = suppression.round_to_privacy_step(counts)
        total = int(rounded_counts.sum())
        omitted = MIN_DISCLOSED_COUNT * (period_count - int(np.count_nonzero(rounded_counts)))
        is_shown = total == 0 or rounded_totals.is_omission_small(total, omitted)
        return total if is_shown else None

    def sum_footfall_bins(self, series: FootfallSeries, bin_edges: Ints) -> RollupSums:
        """Return the sums between `bin_edges`, which must bound intervals of the calendar."""
        return rounded_totals.round_bins(series.sum_bins(bin_edges))

    def sum_footfall_range(
        self, series: FootfallSeries, start: int, end: int, timezone: str
    ) -> RollupSums:
        """Return the sums over [start, end), in whole `visit_period_s`, as a single interval."""
        return rounded_totals.round_total(series, start, end, timezone)

    def suppress_small_counts(
        self, table: pl.DataFrame, metrics: Sequence[str], counts: Sequence[str] = ()
    ) -> pl.DataFrame:
        """Replace values under MIN_DISCLOSED_COUNT with null.

        If the first of `metrics` is small, all of them become null and `withheld` true. Each of
        `counts` is tested separately.
        """
        is_small = (pl.col(metrics[0]) < MIN_DISCLOSED_COUNT).fill_null(value=False)
        table = _add_withheld_column(table).with_columns(
            pl.when(~is_small).then(pl.col(metrics)), withheld=pl.col("withheld") | is_small
        )
        return table.with_columns(
            pl.when(pl.col(name) >= MIN_DISCLOSED_COUNT).then(name) for name in counts
        )

    def filter_events(self, events: pl.DataFrame) -> pl.DataFrame:
        """Keep the events that belong to no visit, which are the capacity events."""
        return events.filter(pl.col("visit").is_null())

    def round_event_counts(self, events: pl.DataFrame) -> pl.DataFrame:
        """Round `people` to a multiple of MIN_DISCLOSED_COUNT. A smaller value becomes null."""
        people = pl.col("people")
        rounded = (people / MIN_DISCLOSED_COUNT).round() * MIN_DISCLOSED_COUNT
        return events.with_columns(pl.when(people >= MIN_DISCLOSED_COUNT).then(rounded))

    def redact_fields[T: BaseModel](self, record: T, public_fields: Collection[str]) -> T:
        """Return `record` with None in every field that is not in `public_fields`."""
        private_fields = type(record).model_fields.keys() - set(public_fields)
        return record.model_copy(update=dict.fromkeys(private_fields))


class _OperatorPolicy(PrivacyPolicy):
    shows_devices = True
    shows_exact_values = True
    journey_period_s = HOUR_S
    visit_period_s = WINDOW_S
    count_step = 1
    min_heat_cell_minutes = 0

    @override
    def round_sums(self, sums: RollupSums, models: SiteOccupancyModels) -> RollupSums:
        return sums

    @override
    def round_histograms(self, histograms: Floats) -> Floats:
        return histograms

    @override
    def sum_period_counts(self, counts: Floats, period_count: int) -> int | None:
        return int(counts.sum())

    @override
    def sum_footfall_bins(self, series: FootfallSeries, bin_edges: Ints) -> RollupSums:
        return series.sum_bins(bin_edges)

    @override
    def sum_footfall_range(
        self, series: FootfallSeries, start: int, end: int, timezone: str
    ) -> RollupSums:
        return series.sum_bins(np.array([start, end]))

    @override
    def suppress_small_counts(
        self, table: pl.DataFrame, metrics: Sequence[str], counts: Sequence[str] = ()
    ) -> pl.DataFrame:
        return _add_withheld_column(table)

    @override
    def filter_events(self, events: pl.DataFrame) -> pl.DataFrame:
        return events

    @override
    def round_event_counts(self, events: pl.DataFrame) -> pl.DataFrame:
        return events

    @override
    def redact_fields[T: BaseModel](self, record: T, public_fields: Collection[str]) -> T:
        return record


def _add_withheld_column(table: pl.DataFrame) -> pl.DataFrame:
    return table if "withheld" in table.columns else table.with_columns(withheld=False)


VIEWER_POLICY = PrivacyPolicy()
OPERATOR_POLICY: PrivacyPolicy = _OperatorPolicy()
