"""Merge surveys that were recorded under earlier versions of a site's plan."""

import numpy as np

from probetrack.common.records import Bools, Floats
from probetrack.radio.matching import MOVE_TOLERANCE_M, compute_spot_distance_m, get_stated_spot
from probetrack.radio.model import Spot
from probetrack.radio.path_loss import DEFAULT_EXPONENT, DEFAULT_FLOOR_LOSS_DB, compute_range_db
from probetrack.radio.survey import RecordedSurvey, Survey
from probetrack.site.plan import Site


def merge_surveys(site: Site, recorded: list[RecordedSurvey]) -> Survey:
    """Concatenate `recorded`, without unknown floors and sniffers or readings from before a move.

    A sniffer whose stated position has changed was either moved, or corrected in the plan. It
    counts as corrected, and keeps its readings, if they fit the new position better than the old.
    """
    index_by_placement: dict[tuple[int, Spot], int] = {}
    placement_parts = []
    for part, sniffer_spots in recorded:
        # The extra element is for sniffer -1, which is no longer in the plan.
        placement_of_sniffer = np.full(len(site.sniffers) + 1, -1)
        for sniffer, spot in sniffer_spots.items():
            placement_of_sniffer[sniffer] = index_by_placement.setdefault(
                (sniffer, spot), len(index_by_placement)
            )
        placement_parts.append(placement_of_sniffer[part.readings["sniffer"]])
    placement_of_row = np.concatenate(placement_parts)
    survey = Survey._make(map(np.concatenate, zip(*(r.survey for r in recorded), strict=True)))

    is_kept = (survey.readings["sniffer"] >= 0) & (survey.floor >= 0)
    for (sniffer, old_spot), placement in index_by_placement.items():
        new_spot = get_stated_spot(site, site.sniffers[sniffer])
        if new_spot is None or compute_spot_distance_m(old_spot, new_spot) <= MOVE_TOLERANCE_M:
            continue
        rows = is_kept & (placement_of_row == placement)
        if rows.any():
            old_std_db = _compute_residual_std_db(site, survey, rows, old_spot)
            new_std_db = _compute_residual_std_db(site, survey, rows, new_spot)
            is_kept[rows] = new_std_db < old_std_db
    return Survey._make(column[is_kept] for column in survey)


def _compute_residual_std_db(site: Site, survey: Survey, rows: Bools, sniffer: Spot) -> float:
    """Return std(RSSI + path loss) over `rows`, under the default log-distance model."""
    east_m, north_m = survey.x_m[rows] - sniffer.x, survey.y_m[rows] - sniffer.y
    is_other_floor = np.array(site.floor_ids)[survey.floor[rows]] != sniffer.floor
    height_m = 1.0 + 3 * is_other_floor
    loss_db: Floats = DEFAULT_EXPONENT * compute_range_db(east_m, north_m, height_m)
    residual_db = survey.readings["rssi"][rows] + loss_db + DEFAULT_FLOOR_LOSS_DB * is_other_floor
    return float(np.std(residual_db))
