"""What is known about each replay besides its run: its name, and how its results are stored."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.store.input_windows import input_windows
from probetrack.store.policy import declare_policy
from probetrack.store.runs import runs
from probetrack.store.schema import Timestamp, define_site_column, metadata

replays = sa.Table(
    "replays",
    metadata,
    define_site_column(),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("created", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("name", sa.Text),
    # Its run only archives the readings, and a recomputation then stores the results.
    sa.Column("deferred", sa.Boolean, nullable=False),
    # Its input is recorded under UNKNOWN_RUN, so its time range is unknown.
    sa.Column("predates_archive", sa.Boolean, nullable=False, server_default="false"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


def save_replay(
    connection: sa.Connection, site_key: int, replay_id: str, name: str | None, *, deferred: bool
) -> None:
    values = {"name": name, "deferred": deferred, "predates_archive": False}
    statement = insert(replays).values(site=site_key, id=replay_id, **values)
    connection.execute(statement.on_conflict_do_update(replays.primary_key, set_=values))


def is_replay_deferred(connection: sa.Connection, site_key: int, replay_id: str) -> bool:
    query = sa.select(replays.c.deferred).filter_by(site=site_key, id=replay_id)
    return bool(connection.scalar(query))


def defer_replays(connection: sa.Connection, site_key: int, replay_ids: set[str]) -> None:
    update = replays.update().filter_by(site=site_key).where(replays.c.id.in_(replay_ids))
    connection.execute(update.values(deferred=True))


def list_replays(connection: sa.Connection, site_key: int) -> list[dict[str, Any]]:
    """Return each replay's columns, with `finished`, `start` and `end`, oldest first."""
    windows = sa.select(input_windows).filter_by(site=site_key, run=replays.c.id)
    is_finished = sa.exists().where(
        runs.c.site == site_key, runs.c.id == replays.c.id, runs.c.finished
    )
    start, end = sa.func.min(input_windows.c.first), sa.func.max(input_windows.c.last)
    query = sa.select(
        *replays.c["id", "name", "predates_archive"],
        sa.cast(sa.extract("epoch", replays.c.created), sa.Double).label("created"),
        is_finished.label("finished"),
        windows.with_only_columns(start).scalar_subquery().label("start"),
        windows.with_only_columns(end).scalar_subquery().label("end"),
    )
    query = query.where(replays.c.site == site_key).order_by(replays.c.created, replays.c.id)
    return [dict(row) for row in connection.execute(query).mappings()]


def delete_replay_row(connection: sa.Connection, site_key: int, replay_id: str) -> None:
    connection.execute(replays.delete().filter_by(site=site_key, id=replay_id))
