"""Site leases as fencing tokens, on real Postgres."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from probetrack.store import leases
from probetrack.store.runs import LIVE, request_run
from probetrack.store.sites import delete_site, save_site
from tests.support.rooms import ROOM
from tests.support.servers import wait_until


def test_a_replaced_worker_cannot_write(backend, site_id):
    with backend.database.begin() as connection:
        site_key = save_site(connection, site_id, ROOM).key
        leases.renew_worker(connection, "old")
        old_lease = leases.rebalance_leases(connection, "old")[site_key]
        leases.require_lease(connection, site_key, old_lease.epoch)
        leases.deregister_worker(connection, "old")
        new_lease = leases.rebalance_leases(connection, "new")[site_key]
        leases.renew_worker(connection, "old")

        leases.require_lease(connection, site_key, new_lease.epoch)
        with pytest.raises(leases.LeaseLostError):
            leases.require_lease(connection, site_key, old_lease.epoch)


def test_deleting_a_site_waits_for_its_commit_without_a_deadlock(backend, site_id):
    blocked_lock_count_query = sa.text("SELECT count(*) FROM pg_locks WHERE NOT granted")
    with backend.database.begin() as connection:
        site_key = save_site(connection, site_id, ROOM).key
        connection.execute(leases.leases.insert().values(site=site_key, worker="", epoch=1))

    def delete_in_transaction():
        with backend.database.begin() as connection:
            delete_site(connection, site_key)

    with ThreadPoolExecutor(1) as pool, backend.database.begin() as commit_connection:
        leases.require_lease(commit_connection, site_key, 1)
        deletion = pool.submit(delete_in_transaction)
        wait_until(lambda: commit_connection.scalar(blocked_lock_count_query))
        request_run(commit_connection, site_key, LIVE)

    deletion.result()
    with backend.database.connect() as connection, pytest.raises(leases.LeaseLostError):
        leases.require_lease(connection, site_key, 1)
