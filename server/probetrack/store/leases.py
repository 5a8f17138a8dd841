"""Which worker holds which site. A lease's epoch fences off every earlier holder."""

import math
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.store.policy import declare_policy
from probetrack.store.schema import Timestamp, define_site_column, metadata
from probetrack.store.sites import sites

LEASE_DURATION = timedelta(seconds=5)

workers = sa.Table(
    "workers",
    metadata,
    # Also the application name of the worker's connections.
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("expires", Timestamp, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)

leases = sa.Table(
    "leases",
    metadata,
    define_site_column(),
    sa.Column("worker", sa.Text, nullable=False),
    # Unix milliseconds at acquisition, so that it still increases after a restore from backup.
    sa.Column("epoch", sa.BigInteger, nullable=False),
    info=declare_policy(erase_by=[], retention=[], in_backup=False),
)


class LeaseLostError(Exception):
    """The site has been deleted, or leased again with a later epoch."""


class SiteLease(NamedTuple):
    """A leased site, with the counters that change when its worker must reload it."""

    site_id: str
    epoch: int
    revision: int
    model_version: int
    enrolment: int


def renew_worker(connection: sa.Connection, worker: str) -> None:
    statement = insert(workers).values(name=worker, expires=sa.func.now() + LEASE_DURATION)
    changes = {"expires": statement.excluded.expires}
    connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_=changes))


def deregister_worker(connection: sa.Connection, worker: str) -> None:
    connection.execute(workers.delete().filter_by(name=worker))


def rebalance_leases(connection: sa.Connection, worker: str) -> dict[int, SiteLease]:
    """Acquire or release leases until `worker` has ceil(sites / workers); return them by site."""
    # A live worker renews every second, so a far expiry was written before a clock step back.
    is_ahead = workers.c.expires > sa.func.clock_timestamp() + 2 * LEASE_DURATION
    expired_names = sa.select(workers.c.name).where((workers.c.expires < sa.func.now()) | is_ahead)
    deletion = workers.delete().where(
        workers.c.name.in_(expired_names.with_for_update(skip_locked=True))
    )
    for name in connection.scalars(deletion.returning(workers.c.name)).all():
        _disconnect_worker(connection, name)
    live_workers = set(connection.scalars(sa.select(workers.c.name)))
    holders = connection.execute(sa.select(sites.c.key, leases.c.worker).outerjoin(leases)).all()
    max_site_count = math.ceil(len(holders) / len(live_workers | {worker}))
    own_sites = sorted(key for key, holder in holders if holder == worker)
    unleased_sites = [
        (key, holder) for key, holder in holders if holder not in live_workers | {worker}
    ]
    if len(own_sites) > max_site_count:
        release = leases.update().where(
            leases.c.site.in_(own_sites[max_site_count:]), leases.c.worker == worker
        )
        connection.execute(release.values(worker=""))
    for key, holder in unleased_sites[: max(max_site_count - len(own_sites), 0)]:
        now_ms = sa.cast(sa.extract("epoch", sa.func.now()) * 1000, sa.BigInteger)
        connection.execute(
            insert(leases)
            .values(site=key, worker=worker, epoch=now_ms)
            .on_conflict_do_update(
                index_elements=["site"],
                set_={"worker": worker, "epoch": sa.func.greatest(leases.c.epoch + 1, now_ms)},
                where=leases.c.worker == holder,
            )
        )
    return load_worker_leases(connection, worker)


def load_worker_leases(connection: sa.Connection, worker: str) -> dict[int, SiteLease]:
    versions = sites.c["revision", "model_version", "enrolment"]
    query = sa.select(sites.c.key, sites.c.id, leases.c.epoch, *versions).join(leases)
    rows = connection.execute(query.where(leases.c.worker == worker))
    return {key: SiteLease(*lease_fields) for key, *lease_fields in rows}


def has_worker(connection: sa.Connection, site_key: int) -> bool:
    holder = sa.select(leases.c.site).join(workers, workers.c.name == leases.c.worker)
    query = holder.where(leases.c.site == site_key, workers.c.expires > sa.func.now())
    return connection.scalar(query) is not None


def disconnect_expired_workers(connection: sa.Connection) -> None:
    """Disconnect expired workers. It takes no lock, so a paused worker cannot block it."""
    expired_names = sa.select(workers.c.name).where(workers.c.expires < sa.func.now())
    for name in connection.scalars(expired_names).all():
        _disconnect_worker(connection, name)


def _disconnect_worker(connection: sa.Connection, worker: str) -> None:
    """A paused worker may have an open transaction, with locks that its successor needs."""
    connection.execute(
        sa.text(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = :name"
            " AND usename = current_user AND pid <> pg_backend_pid()"
        ),
        {"name": worker},
    )


def require_lease(connection: sa.Connection, site_key: int, epoch: int) -> None:
    """Raise LeaseLostError unless `epoch` is current, and lock it until the transaction ends."""
    query = sa.select(leases.c.site).filter_by(site=site_key, epoch=epoch)
    if connection.scalar(query.with_for_update(read=True)) is None:
        raise LeaseLostError
