"""Sniffer uptime, which distinguishes an outage (null) from an empty site (zero)."""

import math
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from probetrack.analytics.aggregation.detection_loss import DetectionLossModel
from probetrack.analytics.areas import list_areas
from probetrack.analytics.periods import WINDOW_S, floor_to_window
from probetrack.common.identifiers import map_id_indexes
from probetrack.common.records import Bools, CheckpointArrays, Floats, Ints
from probetrack.radio.tracking_context import TrackingContext
from probetrack.site.plan import Site
from probetrack.track.pipeline import Step
from probetrack.track.silence import IDLE_TIMEOUT_S

# A longer gap is an outage. Live time advances with heartbeats, whereas a recording has only its
# readings as evidence that a sniffer was online.
MAX_LIVE_GAP_S, MAX_RECORDED_GAP_S = 60.0, float(WINDOW_S)
# Exceeds the longest time from the start of an outage to its detection.
_HISTORY_S = IDLE_TIMEOUT_S + WINDOW_S
_KNOWN, _REPORTED = range(2)
# Parts of `listened_s`: weighted by the fraction of the area's scans that offline sniffers missed,
# and tracked with a radio model that cannot tell passers-by from visitors.
QUALITY_COLUMNS = ("missed_s", "uncalibrated_s")


def sum_uptime_by_window(
    online_times: Floats, max_gap_s: float, weights: Floats
) -> tuple[Ints, Floats]:
    """Return the starts of the W windows that have uptime, and the seconds in each, (W, K).

    `online_times` (N,) are ascending times at which a sniffer was online. Each gap of at most
    `max_gap_s` is uptime, and is multiplied by its row of `weights` (N - 1, K).
    """
    is_online = np.diff(online_times) <= max_gap_s
    starts = online_times[:-1][is_online]
    ends = online_times[1:][is_online]
    weights = weights[is_online]
    # No counted gap exceeds a window, so each crosses at most one window boundary.
    boundaries = np.maximum(floor_to_window(ends), starts)
    windows, inverse = np.unique(floor_to_window(np.append(starts, ends)), return_inverse=True)
    seconds = np.vstack(
        [(boundaries - starts)[:, None] * weights, (ends - boundaries)[:, None] * weights]
    )
    sums = [np.bincount(inverse, column, len(windows)) for column in seconds.T]
    return windows, np.column_stack(sums).astype(float)


class UptimeLedger:
    """Which sniffers were online at each recent time, and how much of that has been reported.

    An outage is detected after it began, so uptime that has been reported can be negated later.
    """

    def __init__(
        self, site: Site, usable: Bools, *, is_live: bool, tracking_context: TrackingContext | None
    ) -> None:
        """With no `tracking_context`, the QUALITY_COLUMNS are zero."""
        self._site, self._is_live = site, is_live
        self._loss_model = tracking_context and DetectionLossModel(tracking_context)
        self._is_uncalibrated = tracking_context is not None and not tracking_context.model.sniffers
        self._weights = _compute_uptime_weights(site, usable)
        areas = list_areas(site)
        self._area_count = len(areas)
        self._uptime_indexes = [areas.index(area.uptime_area) for area in areas]
        # The bounds (N + 1,) of N consecutive segments. Empty before the first step.
        self._times: Floats = np.zeros(0)
        # (N, 2, S): each sniffer's online fraction in a segment, as now known and as reported.
        self._online: Floats = np.zeros((0, 2, len(usable)))

    @property
    def latest_time(self) -> float:
        return float(self._times[-1]) if len(self._times) else -math.inf

    def add_step(self, step: Step) -> None:
        # Live, silence is no outage by itself: a heartbeat shows that a sniffer is online.
        may_be_offline = ~step.online_mask | (not self._is_live)
        if len(self._online):
            may_be_offline |= self._online[-1, _KNOWN] == 0
        self._add_segments(step.positions["time"], step.watermark, step.online_mask)
        for sniffer_mask, start, end in step.outages:
            if (is_offline := sniffer_mask & may_be_offline).any():
                first, last = self._split_segment(start), self._split_segment(end)
                self._online[first:last, _KNOWN, is_offline] = 0

    def _add_segments(self, times: Floats, watermark: float, online: Bools | Floats) -> None:
        times = np.append(times, watermark) if self._is_live else times
        new_times = np.unique(times[(times > self.latest_time) & np.isfinite(times)])
        if not len(new_times):
            return
        times = np.append(self._times[-1:], new_times)
        is_gap = np.diff(times) > (MAX_LIVE_GAP_S if self._is_live else MAX_RECORDED_GAP_S)
        is_bound = _find_required_bounds(times, np.diff(is_gap))
        segments = np.zeros((is_bound.sum() - 1, *self._online.shape[1:]))
        segments[~is_gap[is_bound[:-1]], _KNOWN] = online
        self._times = np.append(self._times[:-1], times[is_bound])
        self._online = np.concatenate([self._online, segments])

    def _split_segment(self, time: float) -> int:
        """Make `time` a bound if it is within the segments, and return its index."""
        index = int(np.searchsorted(self._times, time))
        if 0 < index < len(self._times) and self._times[index] != time:
            self._times = np.insert(self._times, index, time)
            self._online = np.insert(self._online, index, self._online[index - 1], axis=0)
        return index

    def report_changes(self) -> pl.DataFrame:
        """Return the change in uptime since the previous call, by window and area index."""
        values = np.zeros((len(self._online), 3, self._area_count))
        for index in np.flatnonzero(np.diff(self._online, axis=1).any(axis=(1, 2))):
            known, reported = map(self._compute_rates, self._online[index])
            values[index] = known - reported
        changes = values.reshape(len(values), 3 * self._area_count)
        windows, seconds = sum_uptime_by_window(self._times, WINDOW_S, changes)
        seconds = seconds.reshape(len(windows), 3, self._area_count)
        self._online[:, _REPORTED] = self._online[:, _KNOWN]
        self._compact_segments()
        window_indexes, area_indexes = np.nonzero(seconds.any(axis=1))
        listened_s, covered_s, missed_s = seconds[window_indexes, :, area_indexes].T
        return pl.DataFrame(
            {
                "time": windows[window_indexes],
                "place": area_indexes,
                "listened_s": listened_s,
                "covered_s": covered_s,
                "missed_s": missed_s,
                "uncalibrated_s": listened_s * self._is_uncalibrated,
            }
        )

    def _compute_rates(self, online: Floats) -> Floats:
        """Return `listened_s`, `covered_s` and `missed_s` per second, (3, areas).

        A zone has only the last: its uptime is that of its floor.
        """
        rates, fractions = np.zeros((3, self._area_count)), self._weights @ online
        rates[:2, : len(fractions)] = fractions > 0, fractions
        if self._loss_model:
            rates[2] = self._loss_model.estimate_loss(online > 0) * rates[0, self._uptime_indexes]
        return rates

    def _compact_segments(self) -> None:
        """Merge equal neighbours, and drop the segments that no outage can change any more."""
        if len(self._online):
            first = np.searchsorted(self._times[1:], self.latest_time - _HISTORY_S)
            times, online = self._times[first:], self._online[first:]
            is_bound = _find_required_bounds(times, np.diff(online, axis=0).any(axis=(1, 2)))
            self._times, self._online = times[is_bound], online[is_bound[:-1]]

    def create_checkpoint(self) -> dict[str, NDArray[Any]]:
        return {
            "uptime_times": self._times,
            "uptime_online": self._online.copy(),
            "uptime_sniffers": np.array(self._site.sniffer_ids, np.str_),
            "steps": np.zeros((0, 1 + len(self._weights))),  # See `_restore_steps`.
        }

    def restore_checkpoint(self, saved: CheckpointArrays, latest_time: float) -> None:
        if "uptime_times" not in saved:
            self._restore_steps(saved, latest_time)
            return
        online = saved["uptime_online"]
        # A new sniffer has index -1, and so takes the mean of the others.
        mean_online = online.sum(axis=2, keepdims=True) / max(online.shape[2], 1)
        indexes = map_id_indexes(self._site.sniffer_ids, saved["uptime_sniffers"].tolist())
        self._online = np.concatenate([online, mean_online], axis=2)[:, :, indexes]
        self._times = saved["uptime_times"]

    def _restore_steps(self, saved: CheckpointArrays, latest_time: float) -> None:
        """Add the pending steps of a checkpoint up to release 0.2.0.

        Each row has a watermark, then the online fractions of the site and of each floor.
        """
        self._times = np.array([latest_time] if latest_time > 0 else [])
        site = self._site
        floor_keys = [site.get_floor_key(s.floor) if s.floor else "" for s in site.sniffers]
        # An unknown floor has index -1, and so takes the site's column.
        columns = 2 + map_id_indexes(floor_keys, saved["floors"].tolist())
        times = saved["positions"]["time"]
        for step in saved["steps"]:
            self._add_segments(times[times <= step[0]], step[0], step[columns])


def _find_required_bounds(times: Floats, is_change: Bools) -> Bools:
    """Return which of `times` (N + 1,) remain if segments are merged within each window.

    `is_change` (N - 1,) is True where a segment differs from the next.
    """
    crosses_window = np.diff(floor_to_window(times)) != 0
    is_bound = np.ones(len(times), np.bool_)
    is_bound[1:-1] = is_change | crosses_window[:-1] | crosses_window[1:]
    return is_bound


def _compute_uptime_weights(site: Site, usable: Bools) -> Floats:
    """Return each sniffer's weight in the uptime of the site and each floor, (1 + F, S).

    A floor with no usable sniffer takes the site's weights.
    """
    floor_masks = [
        usable & np.array([s.floor == f for s in site.sniffers], np.bool_) for f in site.floor_ids
    ]
    weights = np.array([usable, *(mask if mask.any() else usable for mask in floor_masks)], float)
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return weights
