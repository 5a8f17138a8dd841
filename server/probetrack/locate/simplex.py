"""Trilateration by weighted least squares, minimised with the Nelder-Mead simplex method.

cost(p) = sum(((|p - sniffer| - radius) / radius_std)^2)
"""

import math

import numpy as np

from probetrack.common.jit import kernel
from probetrack.common.records import (
    METHODS,
    Bools,
    BurstArray,
    Bursts,
    Floats,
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

MIN_SNIFFERS = 3
TOLERANCE_M = 1e-3
MAX_ITERATIONS = 200


class SimplexLocator:
    def __init__(self, tracking_context: TrackingContext, name: str = "simplex") -> None:
        require_placed_sniffers(tracking_context, name, MIN_SNIFFERS)
        self.range_model = fit_range_model(tracking_context)
        self._bounds_m = np.array(tracking_context.site.bounds_m, float)
        self._method = METHODS.index(name)

    def locate(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        _locate_bursts(self.range_model, self._bounds_m, self._method, *bursts, positions)


@kernel
def _locate_bursts(
    range_model: RangeModel,
    bounds_m: Floats,
    method: int,
    bursts: BurstArray,
    measurements: MeasurementArray,
    positions: PositionArray,
) -> None:
    min_x_m, min_y_m, max_x_m, max_y_m = bounds_m
    for i in range(len(bursts)):
        first, count = bursts[i]["first"], bursts[i]["count"]
        if count < MIN_SNIFFERS:
            continue
        floor, circles = compute_range_circles(range_model, measurements[first : first + count])
        point, position = _minimise_cost(circles), positions[i]
        position["x"] = min(max(point.real, min_x_m), max_x_m)
        position["y"] = min(max(point.imag, min_y_m), max_y_m)
        position["floor"], position["method"] = floor, method
        position["accuracy"] = compute_fix_radius_m(circles, position["x"], position["y"])


@kernel
def _minimise_cost(circles: Floats) -> complex:
    """Minimise the cost by Nelder and Mead (1965), from the sniffers' weighted centroid.

    Points are complex numbers x + iy. Calling scipy would take milliseconds per burst.
    """
    best, total_weight = 0j, 0.0
    for i in range(len(circles)):
        best += complex(circles[i, X], circles[i, Y]) / circles[i, RADIUS_STD]
        total_weight += 1 / circles[i, RADIUS_STD]
    best /= total_weight
    middle, worst = best + 1, best + 1j
    best_cost = _compute_cost(circles, best)
    middle_cost = _compute_cost(circles, middle)
    worst_cost = _compute_cost(circles, worst)
    for _ in range(MAX_ITERATIONS):
        # Sort the three vertices by cost.
        if worst_cost < middle_cost:
            middle, middle_cost, worst, worst_cost = worst, worst_cost, middle, middle_cost
        if middle_cost < best_cost:
            best, best_cost, middle, middle_cost = middle, middle_cost, best, best_cost
        if worst_cost < middle_cost:
            middle, middle_cost, worst, worst_cost = worst, worst_cost, middle, middle_cost
        if abs(middle - best) + abs(worst - best) < TOLERANCE_M:
            break
        centroid = (best + middle) / 2
        reflected = 2 * centroid - worst
        reflected_cost = _compute_cost(circles, reflected)
        if reflected_cost < best_cost:
            expanded = 3 * centroid - 2 * worst
            worst, worst_cost = reflected, reflected_cost
            expanded_cost = _compute_cost(circles, expanded)
            if expanded_cost < worst_cost:
                worst, worst_cost = expanded, expanded_cost
        elif reflected_cost < middle_cost:
            worst, worst_cost = reflected, reflected_cost
        else:
            contracted = (centroid + (reflected if reflected_cost < worst_cost else worst)) / 2
            contracted_cost = _compute_cost(circles, contracted)
            if contracted_cost < min(reflected_cost, worst_cost):
                worst, worst_cost = contracted, contracted_cost
            else:  # Shrink toward the best vertex.
                middle, worst = (best + middle) / 2, (best + worst) / 2
                middle_cost = _compute_cost(circles, middle)
                worst_cost = _compute_cost(circles, worst)
    return best


@kernel
def _compute_cost(circles: Floats, point: complex) -> float:
    cost = 0.0
    for i in range(len(circles)):
        range_m = math.sqrt((point.real - circles[i, X]) ** 2 + (point.imag - circles[i, Y]) ** 2)
        cost += ((range_m - circles[i, RADIUS]) / circles[i, RADIUS_STD]) ** 2
    return cost
