"""Fit one clock's offset from a reference timescale, by matching events that both contain.

An event is a key and a time. An event of the clock at time t, and a reference event with the same
key at time r, are the same transmission if

    |t - r - offset(x)| <= tolerance,    offset(x) = offset_s + drift * (x - origin),

where x is the event's arrival, which in a file is t. The fit is a sequential RANSAC:

1. Seeds are the modes of t - r, over all pairs with equal keys in a few short blocks of events.
2. Each seed grows into a line: match the events within a radius, refit by iteratively reweighted
   least squares, and quadruple the radius. The line offset(x) = 0 is a candidate too.
3. A line scores the sum of log(tolerance / |residual|) over its matches. So the true offset beats
   an alias one period of a device away, which has about as many matches but larger residuals.
4. The best line is accepted if it clearly beats the others, if chance cannot explain it, and if
   most events that are near a reference event match it. It becomes a segment over its range.
5. The events outside that range are fitted again, which finds steps and changes of drift.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from probetrack.common.records import Bools, Floats, Ints

MIN_MATCH_COUNT = 5
_MAX_FITTED_EVENTS = 2_000
_MAX_SEGMENT_COUNT = 100
_MAX_FALSE_ALARM_RATE = 1e-3
# A longer run of events that a line does not match may have another offset.
_MAX_UNMATCHED_RUN = 20
# Crystals are specified to about 50 ppm each, and the reference drifts too.
_DRIFT_PRIOR, _MAX_DRIFT = 50e-6, 200e-6
_SEED_BLOCK_COUNT, _SEEDS_PER_BLOCK = 4, 3
_MIN_BLOCK_EVENTS, _MAX_BLOCK_EVENTS, _MAX_BLOCK_PAIRS = 16, 64, 50_000
_INITIAL_RADIUS_S = 60.0
# These three are multiples of the tolerance.
_RESIDUAL_FLOOR, _MAX_GROWTH_RESIDUAL, _NEIGHBOURHOOD = 0.03, 4.0, 30.0


class Events(NamedTuple):
    """One clock's events, sorted by arrival. All arrays have shape (N,)."""

    keys: Ints  # below 2**53, so that a float holds them exactly
    times: Floats
    arrivals: Floats

    def select(self, indexes: Ints | Bools | slice) -> Events:
        return Events(self.keys[indexes], self.times[indexes], self.arrivals[indexes])


class Segment(NamedTuple):
    """A linear part of a clock's offset. It applies from the arrival `start` to the next's."""

    start: float
    origin: float
    offset_s: float  # how far the clock is ahead of the reference at the arrival `origin`
    drift: float  # seconds per second
    match_count: int = 0
    max_offset_s: float = 0.0  # the largest magnitude at a match, so without extrapolation

    def compute_offsets_s(self, arrivals: Floats) -> Floats:
        return self.offset_s + self.drift * (arrivals - self.origin)


ZERO_SEGMENT = Segment(-math.inf, 0.0, 0.0, 0.0)


def compute_offsets_s(segments: list[Segment], arrivals: Floats) -> Floats:
    """Evaluate the piecewise linear offset. The first of `segments` starts at minus infinity."""
    starts, origins, offsets_s, drifts, *_ = np.array(segments).T
    indexes = np.searchsorted(starts, arrivals, side="right") - 1
    result: Floats = offsets_s[indexes] + drifts[indexes] * (arrivals - origins[indexes])
    return result


class ReferenceEvents:
    """The events of the clocks that are aligned so far, on the reference timescale."""

    def __init__(self, tolerance_s: float) -> None:
        self.tolerance_s = tolerance_s
        # key + time * 1j, sorted: numpy orders complex numbers lexicographically. The sentinels
        # give every search result two neighbours.
        self._points = np.array([-1, np.inf], np.complex128)

    def add_events(self, keys: Ints, times: Floats) -> None:
        """Add the events that match none of the present ones."""
        is_new = np.abs(self.compute_residuals_s(keys, times)) > self.tolerance_s
        points = np.sort(keys[is_new] + 1j * times[is_new])
        self._points = np.insert(self._points, np.searchsorted(self._points, points), points)

    def compute_residuals_s(self, keys: Ints, times: Floats) -> Floats:
        """Return each time minus the nearest with the same key, or infinity if there is none."""
        indexes = np.searchsorted(self._points, keys + 1j * times)
        before_s, after_s = (
            np.where(points.real == keys, times - points.imag, np.inf)
            for points in (self._points[indexes - 1], self._points[indexes])
        )
        return np.where(np.abs(before_s) < np.abs(after_s), before_s, after_s)

    def find_key_ranges(self, keys: Ints) -> tuple[Ints, Ints]:
        """Return the index of each key's first event, and the number of its events."""
        starts = np.searchsorted(self._points, keys - 0.5)
        return starts, np.searchsorted(self._points, keys + 0.5) - starts

    def compute_rates_per_s(self, keys: Ints, min_duration_s: float) -> Floats:
        """Return the mean rate of the events of each of `keys`, which must all be present."""
        starts, counts = self.find_key_ranges(keys)
        durations_s = self._points.imag[starts + counts - 1] - self._points.imag[starts]
        rates_per_s: Floats = counts / np.maximum(durations_s, min_duration_s)
        return rates_per_s

    def compute_median_gap_s(self, keys: Ints) -> float:
        """Return the median time between consecutive events of any of `keys`, or 0."""
        points = self._points[np.isin(self._points.real, keys)]
        gaps_s = np.diff(points.imag)[np.diff(points.real) == 0]
        return float(np.quantile(gaps_s, 0.5, method="lower")) if len(gaps_s) else 0.0

    def list_differences_s(self, events: Events) -> tuple[Ints, Floats]:
        """Return the index in `events` and the time difference of every pair with equal keys."""
        starts, counts = self.find_key_ranges(events.keys)
        indexes = np.repeat(np.arange(len(starts)), counts)
        point_indexes = np.arange(len(indexes)) + (starts + counts - counts.cumsum())[indexes]
        return indexes, events.times[indexes] - self._points.imag[point_indexes]


class _Candidate(NamedTuple):
    line: Segment
    residuals_s: Floats  # (N,) absolute
    scores: Floats  # (N,) positive for a match, otherwise 0


def fit_segments(events: Events, reference: ReferenceEvents) -> list[Segment]:
    """Return the segments of the clock's offset in order, or none if `events` do not fix it."""
    shared = events.select(reference.find_key_ranges(events.keys)[1] > 0)
    fits: list[tuple[float, float, Segment]] = []
    pending = [shared]
    while pending and len(fits) < _MAX_SEGMENT_COUNT:
        part = pending.pop()
        stride = len(part.keys) // _MAX_FITTED_EVENTS + 1
        if ranges := _fit_line(part.select(slice(None, None, stride)), reference):
            fits += ranges
            starts, ends, _ = zip(*ranges, strict=True)
            pending += (
                part.select((end < part.arrivals) & (part.arrivals < start))
                for end, start in zip([-math.inf, *ends], [*starts, math.inf], strict=True)
            )
    segments: list[Segment] = []
    previous_end = -math.inf
    for start, end, line in sorted(fits):
        if segments and segments[-1][1:4] == line[1:4]:  # Nothing else matched in between.
            previous = segments.pop()
            line = previous._replace(match_count=previous.match_count + line.match_count)
        elif segments:
            # A clock most likely stepped while it recorded nothing, as in a reboot.
            is_between = (previous_end <= events.arrivals) & (events.arrivals <= start)
            arrivals = events.arrivals[is_between]
            gap_index = np.diff(arrivals).argmax()
            line = line._replace(start=float(arrivals[gap_index : gap_index + 2].mean()))
        segments.append(line)
        previous_end = end
    return segments


def _fit_line(events: Events, reference: ReferenceEvents) -> list[tuple[float, float, Segment]]:
    """Return (first arrival, last arrival, line) for each range that the best line matches."""
    if len(events.keys) < MIN_MATCH_COUNT:
        return []
    tolerance_s = reference.tolerance_s
    zero = _score_line(ZERO_SEGMENT, events, reference)
    candidates = [zero]
    if np.mean(zero.residuals_s < tolerance_s / 3) < 0.95:
        for seed in _find_seeds(events, reference):
            if not any(_is_on_line(seed, other.line, tolerance_s) for other in candidates[1:]):
                line = _grow_line(seed, events, reference)
                candidates.append(_score_line(line, events, reference))
    best = max(candidates, key=lambda candidate: candidate.scores.sum())
    if np.count_nonzero(best.scores) < MIN_MATCH_COUNT:
        return []
    matched = _find_matched_range(best.scores > 0)
    scores, zero_scores = best.scores[matched], zero.scores[matched]
    match_count, zero_count = np.count_nonzero(scores), np.count_nonzero(zero_scores)
    # A strictly periodic device matches as precisely at other offsets, and more often if it passes
    # the sniffers in turn. So any substantial and equally precise agreement takes precedence.
    if zero_count >= max(MIN_MATCH_COUNT, match_count / 5) and (
        zero_scores.sum() / zero_count >= 0.9 * scores.sum() / match_count
    ):
        best, matched = zero, _find_matched_range(zero.scores > 0)
        match_count = np.count_nonzero(zero.scores[matched])
    elif _is_period_multiple(best.line, events.select(matched), tolerance_s) or _is_chance(
        events, matched, int(match_count), reference
    ):
        return []
    else:
        lines = [candidate.line for candidate in candidates]
        rival_score = _score_rivals(best.line, lines, events.select(matched), reference)
        if rival_score > scores.sum() * (1 - 1 / math.sqrt(match_count)):
            return []
    near_count = np.count_nonzero(best.residuals_s[matched] < _NEIGHBOURHOOD * tolerance_s)
    if match_count < max(MIN_MATCH_COUNT, near_count / 2):
        return []
    indexes = matched.start + np.flatnonzero(best.scores[matched])
    max_offset_s = np.abs(best.line.compute_offsets_s(events.arrivals[indexes])).max()
    line = best.line._replace(max_offset_s=float(max_offset_s))
    is_gap = np.diff(indexes) > _MAX_UNMATCHED_RUN
    is_gap &= np.diff(events.arrivals[indexes]) > 0
    return [
        (
            events.arrivals[run[0]].item(),
            events.arrivals[run[-1]].item(),
            line._replace(match_count=len(run)),
        )
        for run in np.split(indexes, np.flatnonzero(is_gap) + 1)
    ]


def _is_chance(
    events: Events, matched: slice, match_count: int, reference: ReferenceEvents
) -> bool:
    """Return whether unrelated events would give `match_count` matches in some range and offset.

    If each of n events matches by chance with probability p, then k do with probability at most
    exp(-n * KL(k / n, p)) (Chernoff). That is multiplied by the number of offsets and ranges.
    """
    keys = events.keys[matched]
    rates_per_s = reference.compute_rates_per_s(
        keys, min_duration_s=float(np.ptp(events.times)) + 1
    )
    chance = min(2 * reference.tolerance_s * float(rates_per_s.mean()), 1.0)
    fraction = match_count / len(keys)
    if fraction <= chance:
        return True
    divergence = fraction * math.log(fraction / chance)
    if fraction < 1:
        divergence += (1 - fraction) * math.log((1 - fraction) / (1 - chance))
    trial_count = reference.find_key_ranges(events.keys)[1].sum() * len(events.keys)
    return bool(math.log(trial_count) - len(keys) * divergence > math.log(_MAX_FALSE_ALARM_RATE))


def _is_period_multiple(line: Segment, events: Events, tolerance_s: float) -> bool:
    """Return whether a few strictly periodic devices are in phase with or without the offset.

    This is a survey whose sniffers cover different parts, as often as it is a wrong clock.
    """
    if len(np.unique(events.keys)) >= MIN_MATCH_COUNT or abs(line.offset_s) <= tolerance_s:
        return False
    gaps_s = np.diff(events.times[np.lexsort((events.times, events.keys))])
    period_s = float(np.quantile(gaps_s, 0.5, method="lower"))
    is_periodic = period_s > 0 and np.mean(np.abs(gaps_s - period_s) <= tolerance_s / 10) >= 0.5
    return bool(is_periodic and abs(math.remainder(line.offset_s, period_s)) <= tolerance_s)


def _score_rivals(
    best: Segment, lines: list[Segment], events: Events, reference: ReferenceEvents
) -> float:
    """Return the highest score of `lines` and the aliases of `best`, where they differ from it."""
    offsets_s = best.compute_offsets_s(events.arrivals)
    corrected = events._replace(times=events.times - offsets_s)
    period_s = reference.compute_median_gap_s(events.keys)
    shifts_s = {period_s, -period_s, *(seed.offset_s for seed in _find_seeds(corrected, reference))}
    rivals = [*lines, *(best._replace(offset_s=best.offset_s + shift_s) for shift_s in shifts_s)]
    rival_score = 0.0
    for rival in rivals:
        distances_s = np.abs(rival.compute_offsets_s(events.arrivals) - offsets_s)
        if (is_other := distances_s > 2 * reference.tolerance_s).any():
            scores = _score_line(rival, events.select(is_other), reference).scores
            rival_score = max(rival_score, float(scores.sum()))
    return rival_score


def _is_on_line(seed: Segment, line: Segment, tolerance_s: float) -> bool:
    offset_s = float(line.compute_offsets_s(np.array([seed.origin]))[0])
    return abs(offset_s - seed.offset_s) <= tolerance_s


def _score_line(line: Segment, events: Events, reference: ReferenceEvents) -> _Candidate:
    times = events.times - line.compute_offsets_s(events.arrivals)
    residuals_s = np.abs(reference.compute_residuals_s(events.keys, times))
    ratios = np.minimum(residuals_s / reference.tolerance_s, 1)
    scores = np.log((1 + _RESIDUAL_FLOOR) / (ratios + _RESIDUAL_FLOOR))
    return _Candidate(line, residuals_s, scores)


def _find_matched_range(is_match: Bools) -> slice:
    """Return the maximum-sum subarray of is_match - p / 2, where p is the rate of matches."""
    first, last = np.flatnonzero(is_match)[[0, -1]]
    sums = np.concatenate([[0], np.cumsum(is_match - is_match[first : last + 1].mean() / 2)])
    end = int((sums - np.minimum.accumulate(sums)).argmax())
    return slice(int(sums[:end].argmin()), end)


def _find_seeds(events: Events, reference: ReferenceEvents) -> Iterator[Segment]:
    """Yield the strongest modes of the time differences in evenly spaced blocks of events."""
    event_count, tolerance_s = len(events.keys), reference.tolerance_s
    pairs_per_event = reference.find_key_ranges(events.keys)[1].mean()
    size = int(np.clip(_MAX_BLOCK_PAIRS / pairs_per_event, _MIN_BLOCK_EVENTS, _MAX_BLOCK_EVENTS))
    block_count = min(_SEED_BLOCK_COUNT, math.ceil(event_count / size))
    for start in np.linspace(0, max(event_count - size, 0), block_count, dtype=int).tolist():
        indexes, differences_s = reference.list_differences_s(
            events.select(slice(start, start + size))
        )
        order = np.argsort(differences_s, kind="stable")
        arrivals, differences_s = events.arrivals[start + indexes[order]], differences_s[order]
        densities = np.sum(
            [
                np.searchsorted(differences_s, differences_s + width_s)
                - np.searchsorted(differences_s, differences_s - width_s)
                for width_s in tolerance_s * np.array([0.1, 0.3, 1])
            ],
            axis=0,
        )
        min_density = densities.max() / 2
        for _ in range(_SEEDS_PER_BLOCK):
            index = densities.argmax()
            if densities[index] < min_density:
                break
            yield Segment(-math.inf, float(arrivals[index]), float(differences_s[index]), 0.0)
            densities[np.abs(differences_s - differences_s[index]) <= 2 * tolerance_s] = 0


def _grow_line(seed: Segment, events: Events, reference: ReferenceEvents) -> Segment:
    line, tolerance_s, drift_error = seed, reference.tolerance_s, _MAX_DRIFT
    distances_s = np.abs(events.arrivals - seed.origin)
    # Scaling by 4 from _INITIAL_RADIUS_S, and omitting the radii that would add no event.
    levels = np.ceil(np.log2(np.maximum(distances_s / _INITIAL_RADIUS_S, 1)) / 2)
    for level in np.unique(levels):
        near = events.select(levels <= level)
        offsets_s = line.compute_offsets_s(near.arrivals)
        residuals_s = reference.compute_residuals_s(near.keys, near.times - offsets_s)
        limits_s = np.minimum(
            tolerance_s + drift_error * np.abs(near.arrivals - line.origin),
            _MAX_GROWTH_RESIDUAL * tolerance_s,
        )
        is_match = np.abs(residuals_s) <= limits_s
        if not is_match.any():
            break
        arrivals = near.arrivals[is_match]
        line = _regress_offsets(arrivals, (offsets_s + residuals_s)[is_match], tolerance_s)
        drift_error = min(_MAX_DRIFT, tolerance_s / max(arrivals[-1] - arrivals[0], 1))
    return line


def _regress_offsets(arrivals: Floats, offsets_s: Floats, tolerance_s: float) -> Segment:
    """Fit a line with Cauchy weights, and with a Gaussian prior on the drift (ridge regression)."""
    weights = np.full(len(arrivals), (tolerance_s / 10) ** -2)
    origin, offset_s, drift = float(arrivals[0]), float(offsets_s[0]), 0.0
    for _ in range(4):
        origin += float(weights @ (arrivals - origin) / weights.sum())
        offset_s += float(weights @ (offsets_s - offset_s) / weights.sum())
        x, y = arrivals - origin, offsets_s - offset_s
        drift = float((weights * x) @ y / ((weights * x) @ x + _DRIFT_PRIOR**-2))
        squares = (y - drift * x) ** 2
        median_square = np.sort(squares)[len(squares) // 2]
        weights = 1 / (squares + median_square + (_RESIDUAL_FLOOR * tolerance_s) ** 2)
    return Segment(-math.inf, origin, offset_s, drift)
