"""The embedded Postgres and Valkey, with no API or worker."""

from alembic import command

from probetrack.config import Settings
from probetrack.connections import connect_redis
from probetrack.runtime.valkey import run_embedded_valkey
from probetrack.store.migrate import build_alembic_config
from probetrack.store.partitions import ensure_partitions
from tests.support.rooms import START_TIME_S


def test_migrations_match_the_tables(backend):
    """This is `alembic check`."""
    with backend.database.connect() as connection:
        ensure_partitions(connection, START_TIME_S)
        command.check(build_alembic_config(connection))


def test_startup_waits_while_valkey_loads_a_large_append_only_file(tmp_path):
    increment_script = "for i = 1, 500000 do redis.call('INCR', KEYS[1]) end"
    with run_embedded_valkey(tmp_path):
        connect_redis(Settings(tmp_path)).eval(increment_script, 1, "count")

    with run_embedded_valkey(tmp_path):
        assert connect_redis(Settings(tmp_path)).get("count") == b"500000"
