"""Decide which floors and zones of a new plan continue those of the previous plan."""

from collections.abc import Callable, Sequence

import shapely

from probetrack.site.plan import Floor, Site, Zone

# The least intersection over union at which two outlines are taken to be one floor's.
_MIN_OUTLINE_OVERLAP = 0.5


def match_floors(old_plan: Site, new_plan: Site) -> dict[str, str]:
    """Return the old id of each floor of `new_plan` that is not new, by its new id."""
    old_sniffers, new_sniffers = _group_sniffer_ids(old_plan), _group_sniffer_ids(new_plan)

    def shares_sniffers(old: Floor, new: Floor) -> bool:
        old_ids, new_ids = old_sniffers[old.id], new_sniffers[new.id]
        return 2 * len(old_ids & new_ids) > min(len(old_ids), len(new_ids))

    def is_level(old: Floor, new: Floor) -> bool:
        return old.elevation_m == new.elevation_m

    return _match_items(
        old_plan.floors,
        new_plan.floors,
        lambda old, new: old.id == new.id and is_level(old, new) and old.outline == new.outline,
        # Before ids, because renumbering gives a floor the id that another one had.
        lambda old, new: is_level(old, new) and shares_sniffers(old, new),
        lambda old, new: old.id == new.id,
        shares_sniffers,
        lambda old, new: is_level(old, new) and _compute_overlap(old, new) >= _MIN_OUTLINE_OVERLAP,
    )


def match_zones(old_plan: Site, new_plan: Site, old_floor_ids: dict[str, str]) -> dict[str, str]:
    """Like `match_floors`, whose result is `old_floor_ids`. A zone never changes floor."""
    old_zone_ids: dict[str, str] = {}
    for new_floor_id, old_floor_id in old_floor_ids.items():
        old_zone_ids |= _match_items(
            [zone for zone in old_plan.zones if zone.floor == old_floor_id],
            [zone for zone in new_plan.zones if zone.floor == new_floor_id],
            lambda old, new: old.id == new.id,
            lambda old, new: old.polygon == new.polygon,
        )
    return old_zone_ids


def _match_items[T: (Floor, Zone)](
    old_items: Sequence[T], new_items: Sequence[T], *rules: Callable[[T, T], bool]
) -> dict[str, str]:
    """Pair items one to one. Each rule applies to the items that earlier rules left unpaired."""
    unpaired = {item.id: item for item in old_items}
    old_ids: dict[str, str] = {}
    for is_match in rules:
        for new in (item for item in new_items if item.id not in old_ids):
            if old := next((old for old in unpaired.values() if is_match(old, new)), None):
                old_ids[new.id] = unpaired.pop(old.id).id
    return old_ids


def _group_sniffer_ids(plan: Site) -> dict[str, set[str]]:
    ids_by_floor: dict[str, set[str]] = {floor.id: set() for floor in plan.floors}
    for sniffer in plan.sniffers:
        ids_by_floor[sniffer.floor or plan.floors[0].id].add(sniffer.id)
    return ids_by_floor


def _compute_overlap(*floors: Floor) -> float:
    first, second = (shapely.union_all([*map(shapely.Polygon, f.outline)]) for f in floors)
    return float((first & second).area / (first | second).area)
