"""The queue of key days whose positions and roll-ups must be computed again."""

from collections.abc import Iterable
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from probetrack.store.input_windows import InputDay
from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, match_any, metadata

# The origins that are not the id of a replay: a user's request, and the worker's own.
REPROCESS, AUTOMATIC = "reprocess", "automatic"
_RECOMPUTATION_LOCK = 0x7265636F

recomputations = sa.Table(
    "recomputations",
    metadata,
    define_site_column(),
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    sa.Column("origin", sa.Text, nullable=False),
    # The range to replace, which is within one key day.
    sa.Column("start", sa.Double, nullable=False),
    sa.Column("end", sa.Double, nullable=False),
    sa.Column("changed_until", sa.Double, nullable=False),  # the latest time with changed input
    sa.Column("due", Timestamp, nullable=False),
    # If it is set, the request also waits until the live run has archived up to this time, or
    # has stopped receiving input. With `awaits_input` only the first of these ends the wait.
    sa.Column("min_watermark", sa.Double),
    sa.Column("awaits_input", sa.Boolean, nullable=False),
    sa.Column("progress", sa.Double, nullable=False, server_default="0"),  # from 0 to 1
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class Recomputation(NamedTuple):
    origin: str
    start: float
    end: float
    changed_until: float
    min_watermark: float | None = None
    awaits_input: bool = False


def request_recomputation(
    connection: sa.Connection, site_key: int, request: Recomputation, delay_s: float = 0
) -> None:
    due = sa.func.clock_timestamp() + timedelta(seconds=delay_s)
    connection.execute(recomputations.insert().values(site=site_key, due=due, **request._asdict()))


def request_days(
    connection: sa.Connection, site_key: int, origin: str, days: Iterable[InputDay]
) -> None:
    for day in days:
        request_recomputation(
            connection, site_key, Recomputation(origin, day.start, day.end, day.end)
        )


def load_requests(connection: sa.Connection, site_key: int) -> dict[int, Recomputation]:
    query = sa.select(recomputations.c.id, *recomputations.c[Recomputation._fields])
    rows = connection.execute(query.filter_by(site=site_key).order_by(recomputations.c.id))
    return {request_id: Recomputation(*fields) for request_id, *fields in rows}


def list_due_ids(connection: sa.Connection, site_key: int) -> list[int]:
    """Return the ids of the requests whose delay has elapsed, oldest first."""
    query = sa.select(recomputations.c.id).filter_by(site=site_key)
    return sorted(connection.scalars(query.where(recomputations.c.due <= sa.func.now())))


def load_remaining_days(connection: sa.Connection, site_key: int, origin: str) -> float:
    """Return the number of unfinished requests of `origin`, less the fractions that are done."""
    query = sa.select(sa.func.sum(1 - recomputations.c.progress))
    return connection.scalar(query.filter_by(site=site_key, origin=origin)) or 0.0


def save_progress(
    connection: sa.Connection, site_key: int, request_ids: list[int], progress: float
) -> None:
    update = recomputations.update().filter_by(site=site_key).values(progress=progress)
    connection.execute(update.where(match_any(recomputations.c.id, request_ids)))


def delete_requests(connection: sa.Connection, site_key: int, request_ids: list[int]) -> None:
    deletion = recomputations.delete().filter_by(site=site_key)
    connection.execute(deletion.where(match_any(recomputations.c.id, request_ids)))


def delay_automatic_requests(connection: sa.Connection, site_key: int, delay_s: float) -> None:
    min_due = sa.func.clock_timestamp() + timedelta(seconds=delay_s)
    update = recomputations.update().filter_by(site=site_key, origin=AUTOMATIC)
    connection.execute(update.values(due=sa.func.greatest(recomputations.c.due, min_due)))


def release_waiting_requests(connection: sa.Connection, site_key: int) -> None:
    update = recomputations.update().filter_by(site=site_key)
    connection.execute(update.values(min_watermark=None))


def try_lock_recomputation(connection: sa.Connection, site_key: int) -> bool:
    """Return whether this transaction is now the only one that recomputes the site."""
    lock = sa.func.pg_try_advisory_xact_lock(_RECOMPUTATION_LOCK, site_key)
    return bool(connection.scalar(sa.select(lock)))
