"""A run is one pass of the pipeline over a site's input: the live one, or a replay.

Its durable state is a checkpoint, and a journal of the steps taken since. Repeating those steps
over the same stream entries rebuilds the state exactly.
"""

from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, insert

from probetrack.store.copy import open_copy
from probetrack.store.policy import declare_policy
from probetrack.store.run_documents import JournalStep, RunStatus
from probetrack.store.schema import Timestamp, define_site_column, metadata

LIVE = "live"
# An upload that stalls for this long is unloaded, and resumes if the file is replayed again.
UPLOAD_TIMEOUT = timedelta(minutes=10)

# A checkpoint is stored in rows of this size: as one value it would be copied several times.
CHECKPOINT_PART_BYTES = 2**18

# A key in the status of a replay that has no readings in Redis and no state about devices.
_PURGED_KEY = "purged"

runs = sa.Table(
    "runs",
    metadata,
    define_site_column(),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("requested", Timestamp, nullable=False, server_default=sa.func.now()),
    sa.Column("finished", sa.Boolean, nullable=False, server_default="false"),
    sa.Column("status", JSONB, nullable=False, server_default="{}"),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)

checkpoints = sa.Table(
    "checkpoints",
    metadata,
    define_site_column(),
    sa.Column("run", sa.Text, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)

journal = sa.Table(
    "journal",
    metadata,
    define_site_column(),
    sa.Column("run", sa.Text, primary_key=True),
    sa.Column("number", sa.BigInteger, sa.Identity(), primary_key=True),
    sa.Column("steps", JSONB, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)


class RunState(NamedTuple):
    finished: bool
    status: RunStatus


def request_run(connection: sa.Connection, site_key: int, run_id: str) -> None:
    """Create the run, or record that it has new input and is no longer purged."""
    statement = insert(runs).values(site=site_key, id=run_id)
    unpurged_status = runs.c.status.op("-")(sa.cast(_PURGED_KEY, sa.Text))
    changes = {"requested": sa.func.now(), "status": unpurged_status}
    connection.execute(statement.on_conflict_do_update(index_elements=["site", "id"], set_=changes))


def lock_run(connection: sa.Connection, site_key: int, run_id: str) -> bool:
    """Return whether the run exists, and keep it from being deleted until the transaction ends."""
    query = sa.select(runs.c.id).filter_by(site=site_key, id=run_id)
    return connection.scalar(query.with_for_update(read=True, key_share=True)) is not None


def delete_run(connection: sa.Connection, site_key: int, run_id: str) -> None:
    connection.execute(runs.delete().filter_by(site=site_key, id=run_id))
    for table in checkpoints, journal:
        connection.execute(table.delete().filter_by(site=site_key, run=run_id))


def list_active_replays(connection: sa.Connection, site_keys: list[int]) -> set[tuple[int, str]]:
    query = sa.select(runs.c.site, runs.c.id).where(
        runs.c.site.in_(site_keys),
        runs.c.id != LIVE,
        ~runs.c.finished,
        runs.c.requested > sa.func.now() - UPLOAD_TIMEOUT,
    )
    return {(site, run_id) for site, run_id in connection.execute(query)}


def list_checkpointed_replays(connection: sa.Connection, site_key: int) -> list[str]:
    """Return the ids of the site's unfinished replays that have saved state."""
    query = sa.select(checkpoints.c.run).filter_by(site=site_key).where(checkpoints.c.run != LIVE)
    return list(connection.scalars(query.distinct()))


def find_unpurged_replay(
    connection: sa.Connection, site_key: int, min_idle_s: float
) -> tuple[str, bool] | None:
    """Return the id and `finished` of a replay that has had no chunk for `min_idle_s`."""
    query = sa.select(runs.c.id, runs.c.finished).where(
        runs.c.site == site_key,
        runs.c.id != LIVE,
        ~runs.c.status.has_key(_PURGED_KEY),
        runs.c.requested < sa.func.now() - max(timedelta(seconds=min_idle_s), UPLOAD_TIMEOUT),
    )
    row = connection.execute(query.order_by(runs.c.finished).limit(1)).first()
    return None if row is None else (row.id, row.finished)


def mark_replay_purged(connection: sa.Connection, site_key: int, run_id: str) -> None:
    purged_status = runs.c.status.concat({_PURGED_KEY: True})
    connection.execute(
        runs.update().filter_by(site=site_key, id=run_id).values(status=purged_status)
    )


def load_run_state(connection: sa.Connection, site_key: int, run_id: str) -> RunState | None:
    query = sa.select(runs.c.finished, runs.c.status).filter_by(site=site_key, id=run_id)
    row = connection.execute(query).first()
    return None if row is None else RunState(*row)


def load_live_statuses(connection: sa.Connection) -> list[RunStatus]:
    return list(connection.scalars(sa.select(runs.c.status).filter_by(id=LIVE)))


def load_checkpoint_and_journal(
    connection: sa.Connection, site_key: int, run_id: str
) -> tuple[bytes | None, list[JournalStep]]:
    """Return the checkpoint and the steps after it."""
    parts_query = sa.select(checkpoints.c.data).filter_by(site=site_key, run=run_id)
    checkpoint = b"".join(connection.scalars(parts_query.order_by(checkpoints.c.start))) or None
    query = sa.select(journal.c.steps).filter_by(site=site_key, run=run_id)
    step_lists = connection.scalars(query.order_by(journal.c.number))
    return checkpoint, [step for steps in step_lists for step in steps]


def save_steps(
    connection: sa.Connection,
    site_key: int,
    run_id: str,
    steps: list[JournalStep],
    status: RunStatus,
) -> None:
    connection.execute(journal.insert(), {"site": site_key, "run": run_id, "steps": steps})
    connection.execute(runs.update().filter_by(site=site_key, id=run_id).values(status=status))


def save_checkpoint(
    connection: sa.Connection,
    site_key: int,
    run_id: str,
    checkpoint: memoryview | None,
    status: RunStatus,
) -> None:
    """Replace the checkpoint and empty the journal. `checkpoint=None` marks the run finished."""
    changes = {"status": status, "finished": checkpoint is None}
    connection.execute(runs.update().filter_by(site=site_key, id=run_id).values(changes))
    connection.execute(journal.delete().filter_by(site=site_key, run=run_id))
    connection.execute(checkpoints.delete().filter_by(site=site_key, run=run_id))
    if checkpoint is not None:
        with open_copy(connection, checkpoints.name, checkpoints.c.keys()) as copy:
            copy.set_types(["int4", "text", "int8", "bytea"])
            for start in range(0, len(checkpoint), CHECKPOINT_PART_BYTES):
                copy.write_row(
                    (site_key, run_id, start, checkpoint[start : start + CHECKPOINT_PART_BYTES])
                )
