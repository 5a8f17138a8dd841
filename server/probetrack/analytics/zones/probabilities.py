"""The probability that a position lies in each zone, by quasi-Monte Carlo importance sampling.

A position gives a mean and a variance. Its distribution is taken to be the maximum-entropy
distribution over the floor with those moments. In open space that is a Gaussian. Near walls the
samples are exponentially tilted to restore the moments, because a truncated Gaussian would move
people from edge zones to central ones.
"""

from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import shapely
from cachetools import cached

from probetrack.analytics.zones.raster import ZoneRaster, rasterize_zones
from probetrack.common.jit import vector_kernel
from probetrack.common.records import Bools, Floats, Ints, PositionArray
from probetrack.site.plan import Site

# The radius that contains 90% of an isotropic 2D Gaussian, in standard deviations.
RADIUS_90_SIGMAS = 2.146
# A position is withheld if its probability of being in a private zone is at least this.
PRIVATE_PROBABILITY = 0.1

_SAMPLE_COUNT = 48
_PATTERN_COUNT = 61
_PROPOSAL_STD = 1.25  # wider than the Gaussian, so that tilting has samples in the tails
_NEWTON_STEPS = 3
_RIDGE = 0.02


class ZoneProbabilities(NamedTuple):
    """A sparse matrix, sorted by row: position `row` lies in `zone` with `probability`."""

    row: Ints
    zone: Ints  # an index into the site's zones
    probability: Floats


class ZoneMap:
    """A site's zone geometry. Use `get_zone_map`, which shares instances."""

    def __init__(self, site: Site) -> None:
        self.ids = [zone.id for zone in site.zones]
        self.raster = rasterize_zones(site)
        self._is_private = np.array([zone.private for zone in site.zones], np.bool_)
        self._private_areas: dict[int, shapely.Geometry] = {}
        for index, floor in enumerate(site.floor_ids):
            if rings := [z.polygon for z in site.zones if z.private and z.floor == floor]:
                self._private_areas[index] = shapely.union_all([shapely.Polygon(r) for r in rings])
        # A raster with all private zones merged into one, so that overlaps count once.
        pair_patches = np.repeat(
            np.arange(len(self.raster.weight)), np.diff(self.raster.first_zone)
        )
        is_private_pair = self._is_private[self.raster.zones]
        is_private_patch = np.bincount(pair_patches, is_private_pair, len(self.raster.weight)) > 0
        self._private_raster = self.raster._replace(
            first_zone=np.append(0, np.cumsum(is_private_patch)),
            zones=np.zeros(is_private_patch.sum(), np.int32),
        )

    def compute_probabilities(self, positions: PositionArray) -> ZoneProbabilities:
        """Return the zone probabilities of `positions`. A position outside is in no zone."""
        return _compute_probabilities(self.raster, positions, len(self.ids))

    def is_possibly_private(self, positions: PositionArray) -> Bools:
        """Return whether each position is in a private zone, or is with PRIVATE_PROBABILITY."""
        private = np.zeros(len(positions), np.bool_)
        for floor, area in self._private_areas.items():
            rows = np.flatnonzero(positions["floor"] == floor)
            x_m, y_m = positions["x"][rows], positions["y"][rows]
            private[rows] = shapely.intersects_xy(area, x_m, y_m)
            radius_m = 2 * positions["accuracy"][rows]
            x0, y0, x1, y1 = shapely.bounds(area)
            near = (x_m + radius_m > x0) & (x_m - radius_m < x1)
            rows = rows[near & (y_m + radius_m > y0) & (y_m - radius_m < y1)]
            memberships = _compute_probabilities(self._private_raster, positions.take(rows), 1)
            private[rows[memberships.row[memberships.probability >= PRIVATE_PROBABILITY]]] = True
        return private


def _build_cache_key(site: Site) -> str:
    return site.model_dump_json(include={"floors", "zones"})


@cached(WeakValueDictionary[str, ZoneMap](), key=_build_cache_key)
def get_zone_map(site: Site) -> ZoneMap:
    """Return the zone map of `site`, which is cached for as long as it is referenced."""
    return ZoneMap(site)


def _build_sample_patterns() -> Floats:
    """Return (patterns, 3, samples): x and y in standard deviations, and an importance weight.

    Each pattern is a Fibonacci spiral. Positions use different patterns, so that no small zone is
    always missed.
    """
    pattern, sample = np.arange(_PATTERN_COUNT)[:, None], np.arange(_SAMPLE_COUNT)
    golden = (np.sqrt(5) - 1) / 2
    quantile = (sample + (pattern + 0.5) / _PATTERN_COUNT) / _SAMPLE_COUNT
    radius = _PROPOSAL_STD * np.sqrt(-2 * np.log1p(-quantile))
    angle = 2 * np.pi * golden * (sample + pattern)
    weight = np.exp(-(radius**2) / 2 * (1 - _PROPOSAL_STD**-2))
    parts = [radius * np.cos(angle), radius * np.sin(angle), weight]
    return np.stack(parts, axis=1).astype(np.float32)


_SAMPLE_PATTERNS = _build_sample_patterns()


def _compute_probabilities(
    raster: ZoneRaster, positions: PositionArray, zone_count: int
) -> ZoneProbabilities:
    max_zones_per_position = min(zone_count, _SAMPLE_COUNT * raster.depth)
    capacity = len(positions) * min(max_zones_per_position, 8) + max_zones_per_position
    parts = [ZoneProbabilities(np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, "f4"))]
    next_index = 0
    positions = np.ascontiguousarray(positions)
    while max_zones_per_position and next_index < len(positions):
        output = ZoneProbabilities(
            np.empty(capacity, np.int64),
            np.empty(capacity, np.int32),
            np.empty(capacity, np.float32),
        )
        scratch = (
            np.zeros(zone_count, np.float32),
            np.empty(_SAMPLE_COUNT, "f4"),
            np.empty(_SAMPLE_COUNT, "i4"),
        )
        next_index, count = _integrate_positions(
            raster,
            _SAMPLE_PATTERNS,
            positions,
            next_index,
            capacity - max_zones_per_position,
            output,
            *scratch,
        )
        parts.append(
            ZoneProbabilities(output.row[:count], output.zone[:count], output.probability[:count])
        )
    return ZoneProbabilities(*map(np.concatenate, zip(*parts, strict=True)))


@vector_kernel
def _integrate_positions(
    raster: ZoneRaster,
    patterns: Floats,
    positions: PositionArray,
    start: int,
    max_count: int,
    output: ZoneProbabilities,
    mass: Floats,
    weights: Floats,
    patches: Ints,
) -> tuple[int, int]:
    """Fill `output` for positions from `start`, stopping once it has over `max_count` entries.

    Return the next position's index and the entry count. `mass` (Z,), which is all zero between
    positions, `weights` and `patches` are workspaces.
    """
    count = 0
    for i in range(start, len(positions)):
        if count > max_count:
            return i, count
        position = positions[i]
        grid = raster.grids[position["floor"]]
        sigma = position["accuracy"] / RADIUS_90_SIGMAS / raster.step_m
        column = (position["x"] - grid["x0_m"]) / raster.step_m
        row = (position["y"] - grid["y0_m"]) / raster.step_m
        if position["outside"] or grid["rows"] == 0 or not abs(sigma + column + row) < 1e12:
            continue
        pattern = patterns[(int(position["time"] * 1000) ^ position["device"]) % _PATTERN_COUNT]
        offsets_x, offsets_y, importance = pattern[0], pattern[1], pattern[2]
        for sample in range(_SAMPLE_COUNT):
            # The grid's border is outside the floor, and represents everything beyond it.
            sample_column = min(
                max(int(column + sigma * offsets_x[sample]), 0), grid["columns"] - 1
            )
            sample_row = min(max(int(row + sigma * offsets_y[sample]), 0), grid["rows"] - 1)
            patches[sample] = raster.patches[
                grid["first"] + sample_row * grid["columns"] + sample_column
            ]
        total, is_uniform = 0.0, True
        for sample in range(_SAMPLE_COUNT):
            prior_weight = raster.weight[patches[sample]]
            is_uniform &= prior_weight == raster.weight[patches[0]]
            weights[sample] = prior_weight * importance[sample]
        for _ in range(0 if is_uniform else _NEWTON_STEPS):
            _tilt_weights(offsets_x, offsets_y, weights)
        first = count
        for sample in range(_SAMPLE_COUNT):
            total += weights[sample]
            for z in range(
                raster.first_zone[patches[sample]], raster.first_zone[patches[sample] + 1]
            ):
                zone = raster.zones[z]
                if mass[zone] == 0 and weights[sample] > 0:
                    output.zone[count] = zone
                    count += 1
                mass[zone] += weights[sample]
        for k in range(first, count):
            output.row[k], output.probability[k] = i, min(mass[output.zone[k]] / total, 1.0)
            mass[output.zone[k]] = 0
    return len(positions), count


@vector_kernel
def _tilt_weights(x: Floats, y: Floats, weights: Floats) -> None:
    """Tilt `weights` by one Newton step toward zero mean and unit variance.

    With features f = (x, y, q) and q = (x**2 + y**2) / 2 - 1:

        weights *= exp(-f @ inverse(covariance(f) + _RIDGE * I) @ mean(f))

    Locals: s* are weighted sums, m* means, c* cofactors, t* the step times the determinant, and g*
    the step divided by 8.
    """
    one, half = np.float32(1), np.float32(0.5)
    total = sx = sy = sq = sxx = sxy = sxq = syy = syq = sqq = np.float32(0)
    for s in range(len(weights)):
        w, q = weights[s], half * (x[s] * x[s] + y[s] * y[s]) - one
        wx, wy, wq = w * x[s], w * y[s], w * q
        total, sx, sy, sq = total + w, sx + wx, sy + wy, sq + wq
        sxx, sxy, sxq = sxx + wx * x[s], sxy + wx * y[s], sxq + wx * q
        syy, syq, sqq = syy + wy * y[s], syq + wy * q, sqq + wq * q
    mx, my, mq = sx / total, sy / total, sq / total
    # The covariance [[a, b, c], [b, d, e], [c, e, f]] is inverted by its cofactors.
    a, b, c = sxx / total - mx * mx + _RIDGE, sxy / total - mx * my, sxq / total - mx * mq
    d, e = syy / total - my * my + _RIDGE, syq / total - my * mq
    f = sqq / total - mq * mq + _RIDGE
    ca, cb, cc = d * f - e * e, c * e - b * f, b * e - c * d
    cd, ce, cf = a * f - c * c, b * c - a * e, a * d - b * b
    tx = ca * mx + cb * my + cc * mq
    ty = cb * mx + cd * my + ce * mq
    tq = cc * mx + ce * my + cf * mq
    # Limit the step to unit length, so that an infeasible fit does not diverge.
    scale = -1 / (8 * max(a * ca + b * cb + c * cc, np.sqrt(tx * tx + ty * ty + tq * tq)))
    gx, gy, gq = np.float32(tx * scale), np.float32(ty * scale), np.float32(tq * scale)
    for s in range(len(weights)):
        q = half * (x[s] * x[s] + y[s] * y[s]) - one
        # (1 + t/8)^8 approximates exp(t), and vectorises.
        tilt = max(one + gx * x[s] + gy * y[s] + gq * q, half)
        tilt *= tilt
        tilt *= tilt
        weights[s] *= tilt * tilt
