"""Prepare a survey for fitting: validate it, pool it into reference points, and remove gains."""

from typing import NamedTuple

import numpy as np

from probetrack.calibration.noise import (
    compute_row_weights,
    estimate_scan_noise_db,
    fit_noise,
    fit_offsets,
)
from probetrack.calibration.samples import Samples, pool_scans
from probetrack.calibration.scans import Scans, compute_group_means, group_survey_into_scans
from probetrack.calibration.strategies import NestedModelFitter, SnifferLayout
from probetrack.common.errors import InputError
from probetrack.common.records import Floats, Ints
from probetrack.radio.bands import BANDS
from probetrack.radio.building import Building, Points
from probetrack.radio.model import Noise, RadioModel
from probetrack.radio.survey import Survey
from probetrack.site.plan import Site

# Points may be outside, up to the larger of this distance and this fraction of the site's span.
MAX_OUTSIDE_M, MAX_OUTSIDE_FRACTION = 10.0, 0.15
# The prior correlation length of shadowing, in sniffer spacings, and its bounds.
SHADOW_SPACINGS, SHADOW_RANGE_M = 0.5, (2.0, 10.0)


class PreparedSurvey(NamedTuple):
    samples: Samples
    scans: Scans  # band offsets are removed, and device gains are not
    scan_points: Points  # (T,) the position of each scan
    point_of_scan: Ints  # (T,) index of each scan's reference point
    base_model: RadioModel  # holds the fitted noise and band offsets


def validate_survey_points(site: Site, x_m: Floats, y_m: Floats) -> None:
    """Raise InputError if any survey point is too far outside the site's footprint."""
    points_m = np.unique(x_m + 1j * y_m)
    x0, y0, x1, y1 = site.bounds_m
    limit_m = max(MAX_OUTSIDE_M, MAX_OUTSIDE_FRACTION * max(x1 - x0, y1 - y0))
    clipped_m = np.clip([points_m.real, points_m.imag], -1e9, 1e9)
    _, _, distances_m = Building(site).project_to_footprint(*clipped_m)
    if outlier_count := int((distances_m > limit_m).sum()):
        farthest = points_m[distances_m.argmax()]
        raise InputError(
            f"{outlier_count:,} of the {len(points_m):,} survey points lie more than"
            f" {limit_m:.0f} m outside the site, such as ({farthest.real:g}, {farthest.imag:g});"
            " x and y must be in metres, from the site file's origin"
        )


def get_default_noise(layout: SnifferLayout) -> Noise:
    return Noise(shadow_m=float(np.clip(SHADOW_SPACINGS * layout.spacing_m, *SHADOW_RANGE_M)))


def get_default_band_offsets_db(bands: Ints) -> Floats:
    """Return each band's default offset from the most frequent of `bands`, then 0 for unknown."""
    default_db = np.array(RadioModel().band_db)
    most_frequent = np.bincount(bands, minlength=len(BANDS))[: len(BANDS)].argmax()
    return np.append(default_db - default_db[most_frequent], 0)


def prepare_survey(layout: SnifferLayout, survey: Survey) -> PreparedSurvey:
    if not len(survey.readings):
        raise InputError("the survey has no usable readings")
    validate_survey_points(layout.site, survey.x_m, survey.y_m)
    scans, scan_points = group_survey_into_scans(survey)
    band_offsets_db = get_default_band_offsets_db(scans.band)
    scans = scans._replace(dbm=scans.dbm - band_offsets_db[scans.band])
    samples, point_of_scan, sample_row = pool_scans(layout.site, scans, scan_points)
    noise = get_default_noise(layout).model_copy(
        update={"scan_db": round(estimate_scan_noise_db(scans, sample_row), 3)}
    )
    # Gains and path-loss laws depend on each other, so they are fitted alternately.
    has_several_gains = scans.device.any() or np.ptp(scans.band)
    for _ in range(2 if has_several_gains else 0):
        predicted_dbm = _fit_and_predict_dbm(layout, samples, noise)
        device_db, band_db = fit_offsets(scans, sample_row, samples, predicted_dbm, noise)
        band_db = np.append(band_db, 0)
        band_offsets_db += band_db
        scans = scans._replace(dbm=scans.dbm - band_db[scans.band])
        corrected_dbm = scans.dbm - device_db[scans.device[scans.scan]]
        samples = samples._replace(dbm=compute_group_means(sample_row, corrected_dbm))
    noise = fit_noise(samples, samples.dbm - _fit_and_predict_dbm(layout, samples, noise), noise)
    base_model = RadioModel(
        noise=noise, band_db=band_offsets_db[:-1].clip(-60, 60).round(2).tolist()
    )
    return PreparedSurvey(samples, scans, scan_points, point_of_scan, base_model)


def _fit_and_predict_dbm(layout: SnifferLayout, samples: Samples, noise: Noise) -> Floats:
    fit = NestedModelFitter(layout, samples, compute_row_weights(samples, noise)).fit_strategy(
        "positions"
    )
    return layout.predict_rssi_dbm(fit, samples)
