"""Match a model to a site plan, which may have changed since calibration."""

import math

from probetrack.common.errors import InputError
from probetrack.radio.model import RadioModel, SnifferModel, Spot
from probetrack.radio.path_loss import DEFAULT_SNIFFER_HEIGHT_M
from probetrack.site.plan import Site, Sniffer

# A plan edit of up to this distance does not invalidate a sniffer's fit.
MOVE_TOLERANCE_M = 0.5


def get_stated_spot(site: Site, sniffer: Sniffer) -> Spot | None:
    """Return the sniffer's position in the plan, if it has one. The default floor is the first."""
    if sniffer.x is None or sniffer.y is None:
        return None
    return Spot(floor=sniffer.floor or site.floors[0].id, x=sniffer.x, y=sniffer.y)


def get_sniffer_height_m(sniffer: Sniffer) -> float:
    return DEFAULT_SNIFFER_HEIGHT_M if sniffer.height_m is None else sniffer.height_m


def get_valid_fits(site: Site, model: RadioModel) -> dict[str, SnifferModel]:
    """Return, by id, the fits of sniffers that are still in `site` and have not moved."""
    sniffers_by_id, floor_ids = {sniffer.id: sniffer for sniffer in site.sniffers}, site.floor_ids
    return {
        fit.id: fit
        for fit in model.sniffers
        if fit.id in sniffers_by_id
        and fit.floor in floor_ids
        and not _has_moved(fit, get_stated_spot(site, sniffers_by_id[fit.id]))
    }


def resolve_sniffer_models(site: Site, model: RadioModel) -> list[SnifferModel | None]:
    """Return a model for each of the site's sniffers, or None where its position is unknown."""
    fits = get_valid_fits(site, model)
    default_law = model.usual.model_dump()
    models: list[SnifferModel | None] = []
    for sniffer in site.sniffers:
        spot = get_stated_spot(site, sniffer)
        if sniffer.id in fits or spot is None:
            models.append(fits.get(sniffer.id))
        else:
            fields = default_law | spot.model_dump() | {"height_m": get_sniffer_height_m(sniffer)}
            models.append(SnifferModel(id=sniffer.id, stated=spot, **fields))
    return models


def check_model(site: Site, model: RadioModel) -> list[str]:
    """Raise InputError for a model of another site. Return notes on sniffers that do not match."""
    if not model.sniffers:
        return []
    model_ids, fits = [fit.id for fit in model.sniffers], get_valid_fits(site, model)
    floors = sorted({fit.floor for fit in model.sniffers})
    if not set(model_ids) & set(site.sniffer_ids):
        raise InputError(
            f"the model was made for other sniffers ({format_names(model_ids)}), and the site has"
            f" {format_names(site.sniffer_ids) or 'none'}"
        )
    if not set(floors) & set(site.floor_ids):
        raise InputError(
            f"the model was made for other floors ({format_names(floors)}), and the site has"
            f" {format_names(site.floor_ids)}"
        )
    if not fits:
        raise InputError(
            "the model was made for another plan: every sniffer has moved since; calibrate again"
        )
    unfitted_ids = [s.id for s in site.sniffers if s.id not in fits and s.x is not None]
    ids_by_note = {
        "Not in the model, so on the site's default values": [
            s for s in unfitted_ids if s not in model_ids
        ],
        "Moved since calibration, so on the site's default values": [
            s for s in unfitted_ids if s in model_ids
        ],
        "In the model but not in the site": sorted(set(model_ids) - set(site.sniffer_ids)),
    }
    return [f"{note}: {format_names(ids)}." for note, ids in ids_by_note.items() if ids]


def format_names(names: list[str], max_count: int = 5) -> str:
    """Join the first `max_count` names, and append the number omitted."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def _has_moved(fit: SnifferModel, stated: Spot | None) -> bool:
    if (
        stated is None
        or fit.stated is None
        or compute_spot_distance_m(stated, fit.stated) <= MOVE_TOLERANCE_M
    ):
        return False
    # An edit that at least halves the distance to the fitted position is a correction, not a move.
    return not compute_spot_distance_m(stated, fit) < compute_spot_distance_m(fit.stated, fit) / 2


def compute_spot_distance_m(first: Spot, second: Spot) -> float:
    """Return the horizontal distance, or infinity between different floors."""
    return (
        math.dist((first.x, first.y), (second.x, second.y))
        if first.floor == second.floor
        else math.inf
    )
