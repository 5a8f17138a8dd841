"""Bayesian grid localisation from a single burst, with an unknown device gain.

The posterior of a cell is proportional to its prior times the burst's likelihood there. The
estimate is the posterior mean within the layer that has the most mass.
"""

import math

from probetrack.common.jit import lean_kernel, routine
from probetrack.common.records import (
    METHODS,
    Bools,
    BurstArray,
    Bursts,
    MeasurementArray,
    PositionArray,
)
from probetrack.locate.likelihood import GainEstimate, Scan
from probetrack.locate.likelihood_grid import LAYERS_PER_FLOOR, LikelihoodGrid, get_likelihood_grid
from probetrack.locate.posterior import (
    Gaussian2D,
    PosteriorWorkspace,
    compute_posterior,
    create_posterior_workspace,
    evaluate_selected_blocks,
    select_plausible_blocks,
)
from probetrack.radio.tracking_context import TrackingContext

FINGERPRINT = METHODS.index("fingerprint")


class FingerprintLocator:
    def __init__(self, tracking_context: TrackingContext) -> None:
        self._tracking_context = tracking_context

    def locate(self, bursts: Bursts, online_mask: Bools, positions: PositionArray) -> None:
        likelihood_grid = get_likelihood_grid(self._tracking_context, online_mask, coarse=True)
        _locate_bursts(
            likelihood_grid,
            create_posterior_workspace(likelihood_grid.geometry),
            bursts.rows,
            bursts.measurements,
            positions,
        )


@lean_kernel
def _locate_bursts(
    likelihood_grid: LikelihoodGrid,
    workspace: PosteriorWorkspace,
    bursts: BurstArray,
    measurements: MeasurementArray,
    positions: PositionArray,
) -> None:
    scan, gain = Scan(1.0, 0), GainEstimate(0.0, likelihood_grid.gain_variance)
    for i in range(len(bursts)):
        first = bursts[i]["first"]
        burst_measurements = measurements[first : first + bursts[i]["count"]]
        flat_prior = select_plausible_blocks(
            likelihood_grid, burst_measurements, scan, gain, workspace
        )
        max_log_likelihood = evaluate_selected_blocks(
            likelihood_grid, burst_measurements, scan, gain, True, workspace
        )
        max_mass = 0.0
        for layer in range(len(likelihood_grid.geometry.layer_start) - 1):
            layer_posterior = compute_posterior(
                likelihood_grid.geometry, workspace, max_log_likelihood, layer, flat_prior, 1.0
            )
            if layer_posterior.mass > max_mass:
                max_mass = layer_posterior.mass
                write_position(
                    likelihood_grid, layer, layer_posterior.position, FINGERPRINT, positions[i]
                )


@routine
def write_position(
    likelihood_grid: LikelihoodGrid,
    layer: int,
    gaussian: Gaussian2D,
    method: int,
    position: PositionArray,
) -> None:
    """Write `gaussian`, in `layer`, to one POSITION row in site coordinates."""
    grid = likelihood_grid.geometry.grid
    position["x"], position["y"] = grid.x0_m + gaussian.x_m, grid.y0_m + gaussian.y_m
    floor, is_outside = layer // LAYERS_PER_FLOOR, layer % LAYERS_PER_FLOOR == 1
    position["floor"], position["outside"], position["method"] = floor, is_outside, method
    position["accuracy"] = likelihood_grid.radius_scale * compute_radius_90_m(
        gaussian.var_x, gaussian.var_y
    )


@routine
def inflate_radius_m(radius_m: float, bias_variance: float, bias_weight: float) -> float:
    """Add `bias_weight` times the variance that repeated bursts share to a 90% radius."""
    return math.sqrt(radius_m**2 + bias_weight * math.log(10.0) * bias_variance)


@routine
def compute_radius_90_m(var_x: float, var_y: float) -> float:
    """Return the radius that contains 90% of an approximately isotropic 2D Gaussian."""
    return math.sqrt(math.log(10.0) * (var_x + var_y))
