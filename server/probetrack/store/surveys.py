"""A site's survey: readings at known points, kept until deleted, with no device identifier."""

import io
from typing import Any

import numpy as np
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from probetrack.common.errors import NotFoundError
from probetrack.common.records import Ints, allocate_readings
from probetrack.radio.matching import get_stated_spot
from probetrack.radio.model import Spot
from probetrack.radio.survey import RecordedSurvey, Survey
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, metadata
from probetrack.store.sites import StoredSite

_STORED_FIELDS = ("time", "rssi", "frequency", "sniffer")

survey_entries = sa.Table(
    "survey_entries",
    metadata,
    define_site_column(),
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    sa.Column("created", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("readings", sa.Integer, nullable=False),
    # The point and each sniffer's mean RSSI, so that a listing need not load `arrays`.
    sa.Column("summary", JSONB, nullable=False),
    # The floors, and the sniffers with their stated positions, that `arrays` indexes.
    sa.Column("plan", JSONB, nullable=False),
    sa.Column("arrays", sa.LargeBinary, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)
_ENTRY_COLUMNS = [survey_entries.c[name] for name in ("id", "created", "readings", "summary")]


def count_entries_and_readings(connection: sa.Connection, site_key: int) -> tuple[int, int]:
    query = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(survey_entries.c.readings), 0))
    entry_count, reading_count = connection.execute(query.filter_by(site=site_key)).one()
    return entry_count, reading_count


def add_entry(
    connection: sa.Connection, site: StoredSite, survey: Survey, summary: dict[str, Any]
) -> dict[str, Any]:
    """The survey's `device` numbers are stored, so they must identify nothing."""
    file, columns = io.BytesIO(), {name: survey.readings[name] for name in _STORED_FIELDS}
    columns |= {"phone": survey.readings["device"], "x": survey.x_m, "y": survey.y_m}
    np.savez_compressed(file, allow_pickle=False, floor=survey.floor, **columns)
    spots = [get_stated_spot(site.plan, sniffer) for sniffer in site.plan.sniffers]
    plan = {
        "floors": site.plan.floor_ids,
        "sniffers": site.plan.sniffer_ids,
        "spots": [spot and spot.model_dump() for spot in spots],
    }
    row = {"readings": len(survey.readings), "summary": summary, "plan": plan}
    statement = survey_entries.insert().values(site=site.key, arrays=file.getvalue(), **row)
    return _to_entry(connection.execute(statement.returning(*_ENTRY_COLUMNS)).one())


def list_entries(connection: sa.Connection, site_key: int) -> list[dict[str, Any]]:
    query = sa.select(*_ENTRY_COLUMNS).filter_by(site=site_key).order_by(survey_entries.c.id)
    return [_to_entry(row) for row in connection.execute(query)]


def delete_entry(connection: sa.Connection, site_key: int, entry_id: int) -> None:
    statement = survey_entries.delete().filter_by(site=site_key, id=entry_id)
    if not connection.execute(statement).rowcount:
        raise NotFoundError(f"there is no survey entry {entry_id}")


def load_recorded_surveys(connection: sa.Connection, site: StoredSite) -> list[RecordedSurvey]:
    """Return the survey of each entry, oldest first."""
    query = sa.select(survey_entries.c.plan, survey_entries.c.arrays).filter_by(site=site.key)
    recorded = []
    for stored_plan, data in connection.execute(query.order_by(survey_entries.c.id)):
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        sniffer_index = _find_indexes(stored_plan["sniffers"], site.plan.sniffer_ids)
        floor_index = _find_indexes(stored_plan["floors"], site.plan.floor_ids)
        readings = allocate_readings(len(arrays["time"]))
        for field in _STORED_FIELDS:
            readings[field] = arrays[field]
        readings["device"], readings["sniffer"] = arrays["phone"], sniffer_index[arrays["sniffer"]]
        survey = Survey(readings, arrays["x"], arrays["y"], floor_index[arrays["floor"]])
        sniffer_spots = {
            sniffer: Spot(**spot)
            for sniffer, spot in zip(sniffer_index.tolist(), stored_plan["spots"], strict=True)
            if spot and sniffer >= 0
        }
        recorded.append(RecordedSurvey(survey, sniffer_spots))
    return recorded


def _find_indexes(stored_ids: list[str], current_ids: list[str]) -> Ints:
    """Return the index in `current_ids` of each of `stored_ids`, or -1."""
    index_by_id = {id_: index for index, id_ in enumerate(current_ids)}
    return np.array([index_by_id.get(id_, -1) for id_ in stored_ids])


def _to_entry(row: sa.Row[Any]) -> dict[str, Any]:
    return {
        "id": row.id,
        "created": row.created.timestamp(),
        "readings": row.readings,
        **row.summary,
    }
