"""Estimate every sniffer's clock offset from the transmissions that sniffers share.

Clocks join a group one at a time, the one that shares most first. Each is fitted to the merged
events of those that have joined (see `matching`), so a sniffer need only overlap with a neighbour.
It uses the first of these kinds of event that gives a fit:

1. Frames, keyed by device and sequence number.
2. The start of each burst at each sniffer, keyed by device.
3. The same with a tolerance of a second, for times that are rounded or imprecise.

An offset that all clocks share is unobservable, so one clock of each group is the reference: the
one with the highest priority, then that agrees with most others, then that is nearest the median.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from probetrack.common.records import NO_SEQUENCE, Floats, Ints
from probetrack.track.bursts import BURST_GAP_S
from probetrack.track.clocks.matching import (
    MIN_MATCH_COUNT,
    ZERO_SEGMENT,
    Events,
    ReferenceEvents,
    Segment,
    compute_offsets_s,
    fit_segments,
)
from probetrack.track.clocks.sample import SampleArray, sort_series


class _Precision(NamedTuple):
    tolerance_s: float  # between two sniffers' times of one event
    min_offset_s: float  # a smaller offset is not corrected


# Two clocks within 0.1 s of the reference differ by less than BURST_GAP_S, and split no burst.
_FINE = _Precision(tolerance_s=0.03, min_offset_s=0.1)
_COARSE = _Precision(tolerance_s=1.0, min_offset_s=3.0)
_PRECISIONS = (_FINE, _FINE, _COARSE)  # by kind of event
# Sniffers' times of one frame differ by a few milliseconds, and a scan's delays by tens.
_PRECISE_RESIDUAL_S, _MIN_PRECISE_FRACTION = 0.008, 0.55
_MAX_COMPARED_EVENTS = 2_000
_MIN_SCAN_SNIFFER_COUNT = 20
# Scans repeat, so weaker or smaller matches between access points can be aliases.
_MIN_SCAN_MATCH_COUNT, _MIN_SCAN_OFFSET_S = 30, 60.0
# A group is complete after this many clocks in a row have failed to join it.
_MAX_FAILURE_COUNT = 8
_SEQUENCE_COUNT = 4_096


class ClockEstimate(NamedTuple):
    reference: int  # the sniffer whose clock this one's is compared with; possibly itself
    segments: list[Segment]  # all zero if it agrees with the reference

    @property
    def has_offset(self) -> bool:
        return any(segment.offset_s or segment.drift for segment in self.segments)


class _Fit(NamedTuple):
    segments: list[Segment]
    kind: int  # of the events that matched, as an index into _PRECISIONS


type _EventsBySniffer = Mapping[int, list[Events]]  # one Events of each kind


def estimate_clocks(rows: SampleArray, priorities: Mapping[int, float]) -> dict[int, ClockEstimate]:
    """Return the estimate of each sniffer in `rows` that shares enough events with another.

    `priorities` ranks each sniffer's clock as a reference.
    """
    events = _extract_events(rows)
    peers = _find_synchronized_peers(events)
    groups, remaining = [], dict(events)
    while len(remaining) > 1:
        first = max(remaining, key=lambda sniffer: len(remaining[sniffer][-1].keys))
        fits = _align_group(first, remaining, peers)
        remaining = {sniffer: each for sniffer, each in remaining.items() if sniffer not in fits}
        if len(fits) > 1:
            groups.append((first, fits))
    is_scan = _is_scan([fits for _, fits in groups], events, len(rows))
    estimates: dict[int, ClockEstimate] = {}
    for first, fits in groups:
        reference = _choose_reference(fits, events, priorities)
        group = _build_estimates(reference, fits, is_scan)
        if reference != first and any(estimate.has_offset for estimate in group.values()):
            members = {sniffer: events[sniffer] for sniffer in sorted(fits)}
            fits = _align_group(reference, members, peers)
            group = _build_estimates(reference, fits, is_scan)
        estimates |= group
    return estimates


def _extract_events(rows: SampleArray) -> dict[int, list[Events]]:
    rows, is_burst_start = sort_series(rows)
    is_burst_start[1:] |= np.diff(rows["time"]) > BURST_GAP_S
    device_keys = np.unique(rows["device"], return_inverse=True)[1]
    frame_keys = device_keys * _SEQUENCE_COUNT + rows["sequence"]
    has_sequence = rows["sequence"] != NO_SEQUENCE
    events = {}
    sniffers, starts, counts = np.unique(rows["sniffer"], return_index=True, return_counts=True)
    for sniffer, start, count in zip(sniffers.tolist(), starts, counts, strict=True):
        order = start + np.argsort(rows["arrival"][start : start + count], kind="stable")
        times, arrivals = rows["time"][order], rows["arrival"][order]
        frames = Events(frame_keys[order], times, arrivals).select(has_sequence[order])
        bursts = Events(device_keys[order], times, arrivals).select(is_burst_start[order])
        events[sniffer] = [frames, bursts, bursts]
    return events


def _merge_bursts(events: _EventsBySniffer) -> tuple[Events, Ints]:
    """Return all sniffers' burst starts, and the sniffer of each."""
    parts = [bursts for *_, bursts in events.values()]
    sniffers = np.repeat(list(events), [len(bursts.keys) for bursts in parts])
    return Events(*map(np.concatenate, zip(*parts, strict=True))), sniffers


def _find_synchronized_peers(events: _EventsBySniffer) -> dict[int, set[int]]:
    """Return, for each sniffer, those that already agree with it throughout, including itself.

    They join a group together. One at a time, each could be fitted to an alias of a periodic
    device, in a part of the recording that only the others cover.
    """
    if not events:
        return {}
    bursts, sniffers = _merge_bursts(events)
    order = np.lexsort((bursts.times, bursts.keys))
    is_pair = np.diff(bursts.keys[order]) == 0
    is_pair &= np.diff(bursts.times[order]) <= _FINE.tolerance_s / 3
    pairs = np.array([order[:-1][is_pair], order[1:][is_pair]])  # (2, P)
    is_paired = np.zeros(len(sniffers), np.bool_)
    is_paired[pairs] = True
    is_synchronized = np.zeros(max(events) + 1, np.bool_)
    for sniffer in events:
        is_own_paired = is_paired[sniffers == sniffer]
        gaps = np.diff(np.flatnonzero(is_own_paired), prepend=-1, append=len(is_own_paired))
        is_synchronized[sniffer] = is_own_paired.mean() >= 0.9 and gaps.max() <= MIN_MATCH_COUNT
    pair_sniffers = sniffers[pairs][:, is_synchronized[sniffers[pairs]].all(axis=0)]
    edges, counts = np.unique(np.sort(pair_sniffers, axis=0), axis=1, return_counts=True)
    peers = {sniffer: {sniffer} for sniffer in events}
    # A few coincidences also occur by chance, between two groups that disagree.
    min_counts = np.maximum(0.3 * np.bincount(sniffers)[edges].min(axis=0), MIN_MATCH_COUNT)
    for first, second in edges.T[counts >= min_counts].tolist():
        if second not in peers[first]:
            merged = peers[first] | peers[second]
            peers |= dict.fromkeys(merged, merged)
    return peers


def _is_scan(groups: list[dict[int, _Fit]], events: _EventsBySniffer, row_count: int) -> bool:
    """Return whether the readings look like a phone's scans of access points.

    A scan visits the channels at fixed delays, which look like clock offsets of up to about 2 s.
    But it has many access points, one reading per burst, no sequence numbers and imprecise delays.
    """
    fits = {sniffer: fit for group in groups for sniffer, fit in group.items()}
    burst_count = sum(len(bursts.keys) for *_, bursts in events.values())
    if len(events) < _MIN_SCAN_SNIFFER_COUNT or row_count > 1.2 * burst_count:
        return False
    if not fits or any(fit.kind == 0 for fit in fits.values()):
        return False
    offsets_s = np.abs([fit.segments[0].offset_s for fit in fits.values()])
    if np.median(offsets_s) > _COARSE.min_offset_s:
        return False
    match_count = near_count = 0
    for group in groups:
        corrected = {
            sniffer: [_correct_events(events[sniffer][-1], fit)] for sniffer, fit in group.items()
        }
        bursts, sniffers = _merge_bursts(corrected)
        indexes = np.arange(0, len(sniffers), burst_count // _MAX_COMPARED_EVENTS + 1)
        for sniffer, [own] in corrected.items():
            reference = ReferenceEvents(_FINE.tolerance_s)
            reference.add_events(own.keys, own.times)
            others = bursts.select(indexes[sniffers[indexes] != sniffer])
            residuals_s = np.abs(reference.compute_residuals_s(others.keys, others.times))
            match_count += int(np.sum(residuals_s <= _PRECISE_RESIDUAL_S))
            near_count += int(np.sum(residuals_s <= BURST_GAP_S))
    return match_count < _MIN_PRECISE_FRACTION * near_count


def _correct_events(events: Events, fit: _Fit) -> Events:
    return events._replace(times=events.times - compute_offsets_s(fit.segments, events.arrivals))


def _align_group(
    first: int, events: _EventsBySniffer, peers: Mapping[int, set[int]]
) -> dict[int, _Fit]:
    """Fit every clock that can be linked to that of `first`, on the timescale of `first`."""
    references = [ReferenceEvents(precision.tolerance_s) for precision in _PRECISIONS]
    fits = {first: _Fit([ZERO_SEGMENT], kind=1)}
    device_count = max(int(bursts.keys.max()) for *_, bursts in events.values()) + 1
    is_known_device = np.zeros(device_count, np.bool_)
    # A clock that failed is tried again when it shares half as many events more.
    min_counts = dict.fromkeys(events, float(MIN_MATCH_COUNT))
    sniffer: int | None = first
    while sniffer is not None:
        for peer in sorted(peers[sniffer]):
            fits[peer] = fits[sniffer]
            is_known_device[events[peer][-1].keys] = True
            for reference, kind_events in zip(references, events[peer], strict=True):
                keys, times, _ = _correct_events(kind_events, fits[peer])
                reference.add_events(keys, times)
        counts = {
            other: np.count_nonzero(is_known_device[bursts.keys])
            for other, (*_, bursts) in events.items()
            if other not in fits
        }
        eligible = [other for other, count in counts.items() if count >= min_counts[other]]
        sniffer = None
        for other in sorted(eligible, key=lambda other: -counts[other])[:_MAX_FAILURE_COUNT]:
            if fit := _fit_clock(events[other], references):
                sniffer, fits[other] = other, fit
                break
            min_counts[other] = 1.5 * counts[other]
    return fits


def _fit_clock(events: list[Events], references: list[ReferenceEvents]) -> _Fit | None:
    for kind, reference in enumerate(references):
        if segments := fit_segments(events[kind], reference):
            return _Fit(segments, kind)
    return None


def _build_estimates(
    reference: int, fits: Mapping[int, _Fit], is_scan: bool
) -> dict[int, ClockEstimate]:
    """Return the fits as estimates, with their insignificant segments set to an offset of 0."""
    estimates = {}
    for sniffer, fit in fits.items():
        min_offset_s = _MIN_SCAN_OFFSET_S if is_scan else _PRECISIONS[fit.kind].min_offset_s
        min_match_count = _MIN_SCAN_MATCH_COUNT if is_scan else 0
        segments = [
            segment
            if segment.max_offset_s > min_offset_s and segment.match_count >= min_match_count
            else segment._replace(offset_s=0.0, drift=0.0)
            for segment in fit.segments
        ]
        estimates[sniffer] = ClockEstimate(reference, segments)
    return estimates


def _choose_reference(
    fits: Mapping[int, _Fit], events: _EventsBySniffer, priorities: Mapping[int, float]
) -> int:
    """Compare the clocks at several times, so that a clock that stepped loses. Ties go by index."""
    sniffers = sorted(fits)
    corrections: list[tuple[Floats, Floats]] = []  # (reference times, offsets) of each clock
    for sniffer in sniffers:
        bursts = events[sniffer][-1]
        offsets_s = compute_offsets_s(fits[sniffer].segments, bursts.arrivals)
        order = np.argsort(bursts.times - offsets_s)
        corrections.append(((bursts.times - offsets_s)[order], offsets_s[order]))
    all_times = np.concatenate([times for times, _ in corrections])
    times = np.quantile(all_times, np.linspace(0.05, 0.95, 10))
    offsets_s = np.array([np.interp(times, *correction) for correction in corrections])  # (S, 10)
    distances_s = np.abs(offsets_s[:, np.newaxis] - offsets_s)  # (S, S, 10)
    agreements = (distances_s <= _FINE.min_offset_s).all(axis=2).sum(axis=1)
    # The median minimises the sum of distances. Rounding makes the two middle clocks tie.
    totals_s = distances_s.sum(axis=1).mean(axis=1).round(2)
    return max(
        zip(sniffers, agreements, totals_s, strict=True),
        key=lambda item: (priorities[item[0]], item[1], -item[2]),
    )[0]
