"""A commit that keeps failing is logged once, and loses nothing."""

import gc
import sys
import threading
import time

import sqlalchemy as sa

from probetrack.store.runs import LIVE, load_checkpoint_and_journal
from probetrack.store.sites import delete_site, save_site
from probetrack.worker import loop
from tests.support.batch_feeder import BatchFeeder
from tests.support.rooms import ROOM, make_room_burst
from tests.support.servers import wait_until

# The error that Postgres gives on a full disk. A sequence counts even in a failed transaction.
SIMULATE_FULL_DISK_SQL = """
    CREATE SEQUENCE failed_copies;
    CREATE FUNCTION fail_copy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE disk_full USING MESSAGE = 'could not extend file "base/5/'
            || nextval('failed_copies') || '": No space left on device';
    END $$;
    CREATE TRIGGER fail_copy BEFORE INSERT ON checkpoints FOR EACH ROW
        WHEN (NEW.site = {site_key}) EXECUTE FUNCTION fail_copy()
"""
END_FULL_DISK_SQL = "DROP FUNCTION fail_copy CASCADE; DROP SEQUENCE failed_copies"


def test_a_full_disk_is_logged_once_in_one_line(backend, site_id, caplog, monkeypatch):
    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: unraisable.append(event.exc_type))
    monkeypatch.setattr(loop, "TRANSIENT_RETRY_DELAY_S", 0.05)
    with backend.database.begin() as connection:
        site = save_site(connection, site_id, ROOM)
        connection.exec_driver_sql(SIMULATE_FULL_DISK_SQL.format(site_key=site.key))
    BatchFeeder(backend, site_id, ROOM).send_readings(
        make_room_burst(time.time() - 1, 1, 8, 7), time.time()
    )

    def has_failed_repeatedly():
        with backend.database.connect() as connection:
            return connection.scalar(sa.text("SELECT last_value FROM failed_copies")) >= 5

    def has_checkpoint():
        with backend.database.connect() as connection:
            return load_checkpoint_and_journal(connection, site.key, LIVE)[0] is not None

    stop = threading.Event()
    worker = threading.Thread(target=loop.Worker(backend, site_id, stop).run_loop)
    worker.start()
    try:
        try:
            wait_until(has_failed_repeatedly)
        finally:
            with backend.database.begin() as connection:
                connection.exec_driver_sql(END_FULL_DISK_SQL)
        wait_until(has_checkpoint)
    finally:
        stop.set()
        worker.join()
        with backend.database.begin() as connection:
            delete_site(connection, site.key)
    gc.collect()

    assert unraisable == []
    [record] = [record for record in caplog.records if site_id in record.getMessage()]
    assert record.getMessage().endswith("No space left on device")
    assert not record.exc_info
