"""The training data of a fit: reference points, and each sniffer's mean RSSI at them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from probetrack.calibration.scans import Scans, compute_group_means
from probetrack.common.records import Bools, Floats, Ints
from probetrack.radio.building import Points
from probetrack.radio.model import MAX_POINT_PAIRS, MAX_REFERENCE_POINTS
from probetrack.site.cells import build_cells
from probetrack.site.plan import Site

# The scans in one square bin form a reference point. Its side is this fraction of the sniffer
# spacing, clipped to this range.
BIN_SIZE_FRACTION, BIN_SIZE_RANGE_M = 0.1, (0.5, 2.5)
MAX_POINTS_PER_FLOOR = 1_500
# Adjacent points have correlated errors, so they are held out in square blocks this many bins wide.
BLOCK_SIZE_BINS = 4
FOLD_COUNT = 5
SESSION_GAP_S = 600.0


class Samples(NamedTuple):
    """P reference points, and N rows: one for each sniffer that detected a scan at a point.

    Rows are ordered by sniffer and floor.
    """

    reference_points: Points  # (P,)
    scan_counts: Floats  # (P,) scans transmitted at the point
    is_surveyed: Bools  # (P,) False if inferred from unlabelled traffic
    fold: Ints  # (P,) the fold in which the point is held out, or -1
    session: Ints  # (P,) a part of the survey with no gap above SESSION_GAP_S
    point_index: Ints  # (N,)
    sniffer: Ints  # (N,)
    dbm: Floats  # (N,) mean RSSI
    detection_counts: Floats  # (N,) scans detected

    @property
    def row_points(self) -> Points:
        """The reference point of each row, (N,)."""
        return self.reference_points.select_rows(self.point_index)

    @property
    def point_count(self) -> int:
        return len(self.scan_counts)

    def select_points(self, point_mask: Bools) -> Samples:
        """Return the reference points in `point_mask` (P,), renumbered, with their rows."""
        row_mask = point_mask[self.point_index]
        return Samples(
            self.reference_points.select_rows(point_mask),
            self.scan_counts[point_mask],
            self.is_surveyed[point_mask],
            self.fold[point_mask],
            self.session[point_mask],
            (np.cumsum(point_mask) - 1)[self.point_index[row_mask]],
            self.sniffer[row_mask],
            self.dbm[row_mask],
            self.detection_counts[row_mask],
        )

    def group_by_sniffer(self) -> Iterator[tuple[int, slice]]:
        for rows in _iter_runs(self.sniffer):
            yield int(self.sniffer[rows.start]), rows

    def group_by_sniffer_and_floor(self) -> Iterator[slice]:
        floor = self.reference_points.floor[self.point_index]
        return _iter_runs(_combine_sniffer_and_floor(self.sniffer, floor))


def compute_sniffer_spacing_m(site: Site) -> float:
    """Return sqrt(total floor area / sniffer count)."""
    area_m2 = sum(shapely.Polygon(ring).area for floor in site.floors for ring in floor.outline)
    return math.sqrt(area_m2 / max(len(site.sniffers), 1))


def compute_bin_size_m(site: Site) -> float:
    return float(np.clip(BIN_SIZE_FRACTION * compute_sniffer_spacing_m(site), *BIN_SIZE_RANGE_M))


def count_point_pairs(sniffer: Ints, floor: Ints) -> int:
    """Return the total size of the rows' covariance matrices, one for each sniffer and floor."""
    return int((np.bincount(_combine_sniffer_and_floor(sniffer, floor)) ** 2).sum())


def pool_scans(site: Site, scans: Scans, scan_points: Points) -> tuple[Samples, Ints, Ints]:
    """Average `scans` in square bins, which are enlarged until the model's size limits are met.

    Return the samples, each scan's reference point (T,), and the sample row of each scan row.
    """
    bin_size_m = compute_bin_size_m(site)
    while True:
        point_of_scan = assign_bins(scan_points, bin_size_m)
        floor = compute_group_means(point_of_scan, scan_points.floor).round().astype(np.int64)
        keys, sample_row = np.unique(
            scans.sniffer << 32 | point_of_scan[scans.scan], return_inverse=True
        )
        point_index, sniffer = keys & 0xFFFFFFFF, keys >> 32
        if (
            count_point_pairs(sniffer, floor[point_index]) <= MAX_POINT_PAIRS / 4
            and np.bincount(floor).max() <= MAX_POINTS_PER_FLOOR
            and len(floor) <= MAX_REFERENCE_POINTS / 2
        ):
            break
        bin_size_m *= 1.3
    reference_points = Points(
        compute_group_means(point_of_scan, scan_points.x_m),
        compute_group_means(point_of_scan, scan_points.y_m),
        floor,
    )
    times = np.sort(scans.time)
    session_starts = times[1:][np.diff(times) > SESSION_GAP_S]
    session = np.zeros(len(floor), np.int64)
    session[point_of_scan] = np.searchsorted(session_starts, scans.time, side="right")
    samples = Samples(
        reference_points=reference_points,
        scan_counts=np.bincount(point_of_scan).astype(np.float64),
        is_surveyed=np.ones(len(floor), np.bool_),
        fold=assign_folds(reference_points, bin_size_m),
        session=session,
        point_index=point_index,
        sniffer=sniffer,
        dbm=compute_group_means(sample_row, scans.dbm),
        detection_counts=np.bincount(sample_row).astype(np.float64),
    )
    return samples, point_of_scan, sample_row


def assign_bins(points: Points, bin_size_m: float) -> Ints:
    """Return each point's index among the occupied square bins, ordered by floor, y and x."""
    column, row = (
        ((axis_m - axis_m.min(initial=np.inf)) / bin_size_m + 0.5).astype(np.int64)
        for axis_m in (points.x_m, points.y_m)
    )
    key = points.floor.astype(np.int64) << 48 | row << 24 | column
    bin_index: Ints = np.unique(key, return_inverse=True)[1]
    return bin_index


def build_coarse_cells(
    site: Site, max_count: int, *, include_outside: bool = False
) -> tuple[Points, Floats, Bools]:
    """Merge the site's cells into at most `max_count`. Return centroids, prior and outside mask."""
    cells = build_cells(site)
    keep_mask = ~cells.outside | include_outside
    fine_points = Points(cells.x_m, cells.y_m, cells.floor).select_rows(keep_mask)
    prior, is_outside = cells.prior[keep_mask], cells.outside[keep_mask]
    # Inside and outside cells differ by the outline loss, so they are binned as separate floors.
    separated_points = fine_points._replace(floor=2 * fine_points.floor + is_outside)
    bin_size_m = cells.grid.step_m
    max_count = max(max_count, 2 * len(site.floors))
    while (group := assign_bins(separated_points, bin_size_m)).max() >= max_count:
        bin_size_m *= 1.1
    weight = np.bincount(group, prior)
    x_m, y_m, floor = (np.bincount(group, prior * column) / weight for column in fine_points)
    return (
        Points(x_m, y_m, floor.round().astype(np.int64)),
        weight / weight.sum(),
        np.bincount(group, is_outside) > 0,
    )


def assign_folds(points: Points, bin_size_m: float) -> Ints:
    """Assign square blocks of points to folds at random; single points if blocks are too few."""
    block = assign_bins(points, BLOCK_SIZE_BINS * bin_size_m)
    if block.max(initial=0) < FOLD_COUNT:
        block = np.arange(len(block))
    fold: Ints = np.random.default_rng(0).permutation(block.max(initial=0) + 1)[block] % FOLD_COUNT
    return fold


def sort_samples(samples: Samples) -> Samples:
    """Order the rows by sniffer and floor."""
    order = np.lexsort((samples.reference_points.floor[samples.point_index], samples.sniffer))
    return samples._replace(
        point_index=samples.point_index[order],
        sniffer=samples.sniffer[order],
        dbm=samples.dbm[order],
        detection_counts=samples.detection_counts[order],
    )


def concatenate_samples(first: Samples, second: Samples) -> Samples:
    """Append `second` to `first`, renumbering its reference points and sessions."""
    second = second._replace(
        point_index=second.point_index + first.point_count,
        session=second.session + first.session.max(initial=-1) + 1,
    )
    first_points, *first_columns = first
    second_points, *second_columns = second
    points = Points._make(map(np.concatenate, zip(first_points, second_points, strict=True)))
    columns = map(np.concatenate, zip(first_columns, second_columns, strict=True))
    return sort_samples(Samples._make([points, *columns]))


def _combine_sniffer_and_floor(sniffer: Ints, floor: Ints) -> Ints:
    return sniffer << 8 | floor


def _iter_runs(keys: Ints) -> Iterator[slice]:
    """Yield a slice for each run of equal, non-negative `keys`."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(keys)], strict=False)
