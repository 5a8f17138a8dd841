"""Follow a change of floor and zone ids in the small tables that hold ids instead of keys."""

import json
from collections.abc import Mapping

import sqlalchemy as sa

from probetrack.analytics.area_keys import label_displaced_ids, rename_floors
from probetrack.site.plan import Site
from probetrack.store.events import events
from probetrack.store.sites import models
from probetrack.store.surveys import survey_entries


def update_area_references(
    connection: sa.Connection, site_key: int, old_plan: Site, new_plan: Site
) -> None:
    """Both plans must be loaded from the store, so that they have their keys."""
    floor_renames = _find_renames(
        dict(zip(old_plan.floor_keys, old_plan.floor_ids, strict=True)),
        dict(zip(new_plan.floor_keys, new_plan.floor_ids, strict=True)),
    )
    if floor_renames:
        mapping = label_displaced_ids(floor_renames, floor_renames.values())
        _rename_model_floors(connection, site_key, mapping)
        _rename_survey_floors(connection, site_key, mapping)

    old_zone_ids, new_zone_ids = (
        {plan.get_zone_key(zone.id): zone.id for zone in plan.zones}
        for plan in (old_plan, new_plan)
    )
    taken_ids = [new_id for key, new_id in new_zone_ids.items() if old_zone_ids.get(key) != new_id]
    if mapping := label_displaced_ids(_find_renames(old_zone_ids, new_zone_ids), taken_ids):
        update = events.update().filter_by(site=site_key).where(events.c.zone.in_(mapping))
        connection.execute(update.values(zone=sa.case(mapping, value=events.c.zone)))


def _find_renames(old_ids: Mapping[str, str], new_ids: Mapping[str, str]) -> dict[str, str]:
    """Return the new id of each changed id. The arguments map keys to ids."""
    return {old: new_ids[key] for key, old in old_ids.items() if new_ids.get(key, old) != old}


def _rename_model_floors(connection: sa.Connection, site_key: int, mapping: dict[str, str]) -> None:
    versions = connection.scalars(sa.select(models.c.version).filter_by(site=site_key)).all()
    for version in versions:  # One at a time, because a document may take megabytes.
        row_key = {"site": site_key, "version": version}
        text = connection.execute(sa.select(models.c.document).filter_by(**row_key)).scalar_one()
        document = json.dumps(rename_floors(json.loads(text), mapping))
        connection.execute(models.update().filter_by(**row_key).values(document=document))


def _rename_survey_floors(
    connection: sa.Connection, site_key: int, mapping: dict[str, str]
) -> None:
    query = sa.select(*survey_entries.c["id", "summary", "plan"]).filter_by(site=site_key)
    for entry_id, summary, plan in connection.execute(query).all():
        changes = rename_floors({"summary": summary, "plan": plan}, mapping)
        update = survey_entries.update().filter_by(site=site_key, id=entry_id)
        connection.execute(update.values(changes))
