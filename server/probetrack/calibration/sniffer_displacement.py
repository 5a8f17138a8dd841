"""Detect sniffers whose readings contradict their position in the plan."""

import math
from typing import NamedTuple

import numpy as np

from probetrack.calibration.noise import compute_row_weights
from probetrack.calibration.samples import Samples
from probetrack.calibration.solver import POSITION
from probetrack.calibration.strategies import NestedModelFitter, SnifferLayout
from probetrack.calibration.survey_preparation import get_default_noise
from probetrack.radio.model import Noise

# A free position must lower the chi-squared statistic by this amount, and by this fraction.
MIN_CHI2_REDUCTION, MIN_CHI2_FRACTION = 16.0, 0.3
# Walls and antennas alone shift a sniffer's apparent position by some metres.
MIN_DISPLACEMENT_SPACINGS, MIN_DISPLACEMENT_RANGE_M = 0.5, (3.0, 8.0)
# The apparent shift is larger if the devices' positions were inferred.
UNSURVEYED_FACTOR = 1.7
MIN_POINTS = 8


class SnifferDisplacement(NamedTuple):
    sniffer: int
    message: str


def find_displaced_sniffers(
    layout: SnifferLayout, samples: Samples, noise: Noise
) -> list[SnifferDisplacement]:
    """Apply a likelihood-ratio test to each sniffer: its stated position against a free one.

    The statistic is the reduction in chi-squared = sum(weight * residual^2) over its rows.
    """
    if not layout.has_position.any() or samples.point_count < MIN_POINTS:
        return []
    # A long correlation length would down-weight the RSSI gradients that determine a position.
    noise = noise.model_copy(
        update={"shadow_m": min(noise.shadow_m, get_default_noise(layout).shadow_m)}
    )
    weight, site = compute_row_weights(samples, noise), layout.site
    free_layout = layout.clear_positions(np.flatnonzero(layout.has_position).tolist())
    stated_fit = NestedModelFitter(layout, samples, weight).fit_strategy("per-sniffer")
    free_fit = NestedModelFitter(free_layout, samples, weight).fit_strategy("per-sniffer")
    residuals_db = (
        samples.dbm - layout.predict_rssi_dbm(fit, samples) for fit in (stated_fit, free_fit)
    )
    stated_chi2, free_chi2 = (
        np.bincount(samples.sniffer, weight * residual_db**2, layout.sniffer_count)
        for residual_db in residuals_db
    )
    min_reduction = np.maximum(MIN_CHI2_REDUCTION, MIN_CHI2_FRACTION * stated_chi2)
    min_displacement_m = np.clip(
        MIN_DISPLACEMENT_SPACINGS * layout.spacing_m, *MIN_DISPLACEMENT_RANGE_M
    )
    min_displacement_m *= 1 if samples.is_surveyed.any() else UNSURVEYED_FACTOR
    displacements = []
    for index in np.flatnonzero(stated_chi2 - free_chi2 > min_reduction):
        x_m, y_m = free_fit.laws[index, POSITION]
        displacement_m = math.dist((x_m, y_m), layout.xy_m[index])
        if free_fit.floor[index] != layout.floor[index]:
            location_text = f"on floor {site.floors[free_fit.floor[index]].id}"
        elif displacement_m > min_displacement_m:
            location_text = f"{displacement_m:.0f} m away"
        else:
            continue
        if layout.has_position[index]:
            message = (
                f"Sniffer {site.sniffers[index].id} does not fit its position: it sounds as if it"
                f" is {location_text}, near ({x_m:.1f}, {y_m:.1f})."
            )
            displacements.append(SnifferDisplacement(int(index), message))
    return displacements
