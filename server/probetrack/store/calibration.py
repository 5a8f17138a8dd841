"""A site's model versions, and the result of its last calibration check."""

from typing import Any, NamedTuple, TypedDict

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, insert

from probetrack.store.policy import declare_policy
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import models

type ModelSummary = dict[str, Any]  # version, origin, created, strategy and the quality fields

calibration_checks = sa.Table(
    "calibration_checks",
    metadata,
    define_site_column(),
    sa.Column("checked", sa.Double, nullable=False),
    sa.Column("due", sa.Double, nullable=False),
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("warnings", JSONB, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class DisplacementWarning(TypedDict):
    sniffer: str
    message: str
    planned: dict[str, Any]  # the sniffer's entry in the plan at the time of the check


class CalibrationCheck(NamedTuple):
    """The fields are the columns of `calibration_checks`."""

    checked: float  # Unix seconds
    due: float  # Unix seconds of the next check
    outcome: str
    warnings: list[DisplacementWarning]


def load_check(connection: sa.Connection, site_key: int) -> CalibrationCheck | None:
    query = sa.select(*(calibration_checks.c[name] for name in CalibrationCheck._fields))
    row = connection.execute(query.filter_by(site=site_key)).first()
    return CalibrationCheck(*row) if row else None


def save_check(connection: sa.Connection, site_key: int, check: CalibrationCheck) -> None:
    statement = insert(calibration_checks).values(site=site_key, **check._asdict())
    connection.execute(
        statement.on_conflict_do_update(calibration_checks.primary_key, set_=check._asdict())
    )


def get_newest_version(connection: sa.Connection, site_key: int) -> int:
    return connection.scalar(sa.select(sa.func.max(models.c.version)).filter_by(site=site_key)) or 0


def list_versions(
    connection: sa.Connection, site_key: int, before_version: int, limit: int
) -> list[ModelSummary]:
    """Return the versions below `before_version`, newest first."""
    document = sa.cast(models.c.document, sa.JSON)
    query = sa.select(
        models.c.version,
        models.c.origin,
        models.c.created,
        document["strategy"],
        document["quality"],
    ).where(models.c.site == site_key, models.c.version < before_version)
    rows = connection.execute(query.order_by(models.c.version.desc()).limit(limit))
    return [
        {"version": version, "origin": origin, "created": created.timestamp(), "strategy": strategy}
        | quality
        for version, origin, created, strategy, quality in rows
    ]
