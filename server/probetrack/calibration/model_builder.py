"""Build a RadioModel from fitted arrays, and recover the survey samples from a RadioModel."""

from typing import Any

import numpy as np

from probetrack.calibration.detection_fit import fit_detection_model
from probetrack.calibration.samples import Samples, assign_folds, compute_bin_size_m, sort_samples
from probetrack.calibration.strategies import PathLossFit, SiteParameters, SnifferLayout
from probetrack.common.records import Floats
from probetrack.radio.building import Points
from probetrack.radio.fingerprints import spots_to_points
from probetrack.radio.matching import get_stated_spot, get_valid_fits
from probetrack.radio.model import Law, RadioModel
from probetrack.radio.signal_field import SignalField
from probetrack.site.plan import Site

# The model file's key for each column of a table of laws.
_LAW_KEYS = ("x", "y", *Law.model_fields)


def build_model(
    layout: SnifferLayout, samples: Samples, fit: PathLossFit, base_model: RadioModel
) -> RadioModel:
    """Return a model of `fit` and `samples`, with a detection model fitted to both.

    The noise, band offsets and `residual` flag are those of `base_model`.
    """
    site = layout.site
    reference_points = [
        spot | {"scans": scan_count, "surveyed": is_surveyed}
        for spot, scan_count, is_surveyed in zip(
            _serialize_points(layout, samples.reference_points),
            _serialize_counts(samples.scan_counts),
            samples.is_surveyed.tolist(),
            strict=True,
        )
    ]
    sniffers: dict[int, dict[str, Any]] = {
        index: _serialize_law(fit.laws[index])
        | {
            "id": site.sniffers[index].id,
            "floor": site.floors[fit.floor[index]].id,
            "height_m": layout.height_m[index],
            "stated": get_stated_spot(site, site.sniffers[index]),
            "regional": [],
            "heard": {
                "places": samples.point_index[rows].tolist(),
                "dbm": samples.dbm[rows].clip(-200, 60).round(2).tolist(),
                "scans": _serialize_counts(samples.detection_counts[rows]),
            },
        }
        for index, rows in samples.group_by_sniffer()
    }
    for (index, region), law in zip(fit.regional_keys.tolist(), fit.regional_laws, strict=True):
        sniffers[index]["regional"].append(_serialize_law(law) | {"region": region})
    shared = SiteParameters(*fit.site_parameters.round(3).tolist())
    document = dict(base_model) | {
        "usual": {
            "power_dbm": shared.power_dbm,
            "exponent": shared.exponent,
            "floor_loss_db": shared.floor_loss_db,
        },
        "wall_loss_db": shared.wall_loss_db,
        "outline_loss_db": shared.outline_loss_db,
        "regions": _serialize_points(layout, fit.regions),
        "blend_m": round(fit.blend_m, 3),
        "places": reference_points,
        "sniffers": list(sniffers.values()),
    }
    field = SignalField(site, RadioModel.model_validate(document), layout.building)
    paths = field.compute_paths(samples.reference_points)
    document["hearing"], sniffer_logits, is_offline = fit_detection_model(samples, paths)
    for index, sniffer in sniffers.items():
        sniffer["hearing_logit"] = round(sniffer_logits[index], 3)
        sniffer["heard"]["down"] = np.flatnonzero(is_offline[index]).tolist()
    return RadioModel.model_validate(document)


def extract_survey_samples(site: Site, model: RadioModel) -> Samples:
    """Return the survey samples stored in `model`, for the sniffers that have not moved since."""
    points, fits = spots_to_points(site, model.places), get_valid_fits(site, model)
    rows = []
    for index, sniffer_id in enumerate(site.sniffer_ids):
        if sniffer_id in fits:
            stored = fits[sniffer_id].heard
            columns = zip(stored.places, stored.dbm, stored.scans, strict=True)
            rows += [(index, *row) for row in columns]
    sniffer, point_index, dbm, detection_counts = np.array(rows).reshape(-1, 4).T
    is_surveyed = np.array([point.surveyed for point in model.places], np.bool_)
    # Points with the same offline sniffers form a session, so that a refit finds the same outages.
    is_offline = np.zeros((len(is_surveyed), len(fits) + 1), np.bool_)
    for column, fit in enumerate(fits.values()):
        is_offline[fit.heard.down, column] = True
    samples = Samples(
        reference_points=points,
        scan_counts=np.array([point.scans for point in model.places]),
        is_surveyed=is_surveyed,
        fold=np.zeros(len(is_surveyed), np.int64),
        session=np.unique(is_offline, axis=0, return_inverse=True)[1].ravel(),
        point_index=point_index.astype(np.int64),
        sniffer=sniffer.astype(np.int64),
        dbm=dbm,
        detection_counts=detection_counts,
    ).select_points(is_surveyed & (points.floor >= 0))
    fold = assign_folds(samples.reference_points, compute_bin_size_m(site))
    return sort_samples(samples._replace(fold=fold))


def _serialize_law(law: Floats) -> dict[str, Any]:
    return dict(zip(_LAW_KEYS, law.round(3).tolist(), strict=True))


def _serialize_counts(scan_counts: Floats) -> list[float]:
    rounded: list[float] = scan_counts.round(3).clip(0.001).tolist()
    return rounded


def _serialize_points(layout: SnifferLayout, points: Points) -> list[dict[str, Any]]:
    floor_ids = layout.site.floor_ids
    return [
        {"floor": floor_ids[floor], "x": x_m, "y": y_m}
        for floor, (x_m, y_m) in zip(points.floor, points.xy_m.round(3).tolist(), strict=True)
    ]
