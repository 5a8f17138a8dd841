import pytest
from sqlalchemy.exc import IntegrityError

from probetrack.store.runs import LIVE, request_run
from probetrack.store.sites import delete_site, save_site
from probetrack.worker.scheduler import _is_site_deleted
from tests.support.rooms import ROOM


def test_a_write_for_a_deleted_site_is_not_a_job_failure(backend, site_id):
    with backend.database.begin() as connection:
        site = save_site(connection, site_id, ROOM)
        delete_site(connection, site.key)

    with pytest.raises(IntegrityError) as deleted, backend.database.begin() as connection:
        request_run(connection, site.key, LIVE)
    with pytest.raises(IntegrityError) as other, backend.database.begin() as connection:
        connection.exec_driver_sql("INSERT INTO workers (name) VALUES ('no expiry')")

    assert (_is_site_deleted(deleted.value), _is_site_deleted(other.value)) == (True, False)
