"""The fingerprints stored in a model: each sniffer's mean RSSI at each reference point."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probetrack.common.records import Floats, Ints
from probetrack.radio.building import Points
from probetrack.radio.matching import resolve_sniffer_models
from probetrack.radio.model import RadioModel, Spot
from probetrack.site.plan import Site


class Fingerprints(NamedTuple):
    x_m: Floats  # (P,)
    y_m: Floats
    floor: Ints
    dbm: Floats  # (P, S) mean RSSI minus the device's gain; NaN where not detected


def extract_survey_fingerprints(site: Site, model: RadioModel) -> Fingerprints:
    """Return the surveyed reference points that any of the site's sniffers detected, if any."""
    points = spots_to_points(site, model.places)
    dbm = np.full((len(model.places), len(site.sniffers)), np.nan, np.float32)
    for index, sniffer in enumerate(resolve_sniffer_models(site, model)):
        if sniffer is not None:
            dbm[sniffer.heard.places, index] = sniffer.heard.dbm
    surveyed = np.array([point.surveyed for point in model.places], np.bool_)
    keep_mask = surveyed & (points.floor >= 0) & np.isfinite(dbm).any(axis=1)
    return Fingerprints(*points.select_rows(keep_mask), dbm[keep_mask])


def spots_to_points(site: Site, spots: Sequence[Spot]) -> Points:
    """Convert `spots` to arrays. A floor id that is not in `site` becomes the index -1."""
    floor_indexes = {name: index for index, name in enumerate(site.floor_ids)}
    return Points(
        np.array([spot.x for spot in spots], np.float64),
        np.array([spot.y for spot in spots], np.float64),
        np.array([floor_indexes.get(spot.floor, -1) for spot in spots], np.int64),
    )
