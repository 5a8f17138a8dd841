"""Circle intersection: the centroid of the walkable cells inside the most range circles."""

import numpy as np

from probetrack.common.jit import kernel
from probetrack.common.records import (
    METHODS,
    Bools,
    BurstArray,
    Bursts,
    Floats,
    Ints,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.ranges import (
    RADIUS,
    RADIUS_STD,
    RangeModel,
    X,
    Y,
    compute_fix_radius_m,
    compute_range_circles,
    fit_range_model,
    require_placed_sniffers,
)
from probetrack.radio.tracking_context import TrackingContext


class CirclesLocator:
    """Gives a position only where three or more circles overlap."""

    name = "circles"
    min_overlap = 3
    has_centroid_fallback = False

    def __init__(self, tracking_context: TrackingContext) -> None:
        require_placed_sniffers(
            tracking_context, self.name, 1 if self.has_centroid_fallback else self.min_overlap
        )
        self._range_model = fit_range_model(tracking_context)
        cells = tracking_context.cells
        inside = np.flatnonzero(~cells.outside)
        inside = inside[np.argsort(cells.floor[inside], kind="stable")]
        self._cells = np.array([cells.x_m[inside], cells.y_m[inside], cells.prior[inside]], float)
        self._floor_starts = np.searchsorted(
            cells.floor[inside], np.arange(len(tracking_context.site.floors) + 1)
        )

    def locate(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        options = self.min_overlap, self.has_centroid_fallback, METHODS.index(self.name)
        _locate_bursts(
            self._range_model, self._cells, self._floor_starts, *options, *bursts, positions
        )


class PairsLocator(CirclesLocator):
    """Falls back to the overlaps of two circles where no three overlap."""

    name = "circles-pairs"
    min_overlap = 2


class CentresLocator(CirclesLocator):
    """Falls back to the sniffers' centroid, weighted by 1 / range, where no three overlap."""

    name = "circles-centres"
    has_centroid_fallback = True


@kernel
def _locate_bursts(
    range_model: RangeModel,
    cells: Floats,
    floor_starts: Ints,
    min_overlap: int,
    has_centroid_fallback: bool,
    method: int,
    bursts: BurstArray,
    measurements: MeasurementArray,
    positions: PositionArray,
) -> None:
    """`cells` (3, C) holds x, y and prior, sorted by floor; `floor_starts` (F + 1,) indexes it."""
    for i in range(len(bursts)):
        first = bursts[i]["first"]
        floor, circles = compute_range_circles(
            range_model, measurements[first : first + bursts[i]["count"]]
        )
        start, end = floor_starts[floor], floor_starts[floor + 1]
        cell_x_m, cell_y_m, prior = cells[0, start:end], cells[1, start:end], cells[2, start:end]
        overlap, x_m, y_m = _find_max_overlap_centroid(circles, cell_x_m, cell_y_m, prior)
        if overlap < min_overlap:
            if not has_centroid_fallback:
                continue
            total_weight = x_m = y_m = 0.0
            for circle in range(len(circles)):
                total_weight += 1 / circles[circle, RADIUS]
                x_m += circles[circle, X] / circles[circle, RADIUS]
                y_m += circles[circle, Y] / circles[circle, RADIUS]
            x_m, y_m = x_m / total_weight, y_m / total_weight
        position = positions[i]
        position["x"] = x_m
        position["y"] = y_m
        position["floor"] = floor
        position["method"] = method
        position["accuracy"] = compute_fix_radius_m(circles, x_m, y_m)


@kernel
def _find_max_overlap_centroid(
    circles: Floats, x_m: Floats, y_m: Floats, prior: Floats
) -> tuple[float, float, float]:
    """Return the maximum number of circles that cover a cell, and the centroid of such cells.

    A cell's weight is its prior times the sum of 1 / radius over its circles, so that shorter
    ranges dominate where different sets of circles tie.
    """
    overlap, inverse_radius_sum = np.zeros(len(x_m)), np.zeros(len(x_m))
    for circle in range(len(circles)):
        # Without a margin of one standard deviation, the circle would exclude the device half of
        # the time.
        radius_m = circles[circle, RADIUS] + circles[circle, RADIUS_STD]
        centre_x_m, centre_y_m = circles[circle, X], circles[circle, Y]
        inverse_radius = 1 / radius_m
        for cell in range(len(x_m)):
            is_inside = (x_m[cell] - centre_x_m) ** 2 + (y_m[cell] - centre_y_m) ** 2 <= radius_m**2
            overlap[cell] += is_inside
            inverse_radius_sum[cell] += is_inside * inverse_radius
    max_overlap = total_weight = sum_x = sum_y = 0.0
    for cell in range(len(x_m)):
        if overlap[cell] > max_overlap:
            max_overlap, total_weight, sum_x, sum_y = overlap[cell], 0.0, 0.0, 0.0
        if overlap[cell] == max_overlap:
            weight = prior[cell] * inverse_radius_sum[cell]
            total_weight = total_weight + weight
            sum_x = sum_x + weight * x_m[cell]
            sum_y = sum_y + weight * y_m[cell]
    return max_overlap, sum_x / total_weight, sum_y / total_weight
