import io
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from alembic import command

from probetrack.common.errors import InputError, ServiceError
from probetrack.files.backup_file import BackupWriter, verify_backup
from probetrack.runtime.backup import create_backup, list_excluded_tables, restore_database
from probetrack.runtime.binaries import ensure_executable
from probetrack.store.keys import ensure_day_keys
from probetrack.store.migrate import build_alembic_config, migrate_database
from probetrack.store.sites import list_sites, load_site, save_site
from tests.support.databases import open_database, query_scalars
from tests.support.rooms import ROOM, START_TIME_S, make_room_walks, write_readings
from tests.support.servers import build_environment, run_probetrack, start_server, wait_until


@pytest.fixture(scope="module")
def backup(tmp_path_factory):
    """A backup of a running server, with that server's data and command outputs."""
    directory = tmp_path_factory.mktemp("backup")
    file, readings = (
        directory / "night.backup",
        write_readings(directory / "r.csv", make_room_walks(1)),
    )
    with start_server(directory / "data") as server:
        server.add_site("shop", ROOM)
        server.run_command("replay", readings, "--site", "shop")
        with server.backend.database.begin() as connection:
            keys = ensure_day_keys(connection, load_site(connection, "shop"), START_TIME_S * 2)
        wait_until(
            lambda: query_scalars(server.backend.database, "SELECT 1 FROM runs WHERE id = 'live'")
        )
        token, positions = server.create_token("operator"), export_positions(server)
        backup_output = run_probetrack(
            "backup", "--out", file, "--data-dir", directory / "data"
        ).stderr
        restore_result = run_probetrack(
            "restore", file, "--overwrite", "--data-dir", directory / "data", check=False
        )
        assert export_positions(server) == positions
    return SimpleNamespace(**locals())


def export_positions(server):
    return server.api.get("/sites/shop/positions?format=csv").raise_for_status().text


def add_site(settings, name):
    with open_database(settings) as database:
        migrate_database(database)
        with database.begin() as connection:
            save_site(connection, name, ROOM)


def list_site_ids(settings):
    with open_database(settings) as database, database.connect() as connection:
        return [site.id for site in list_sites(connection)]


def rewrite_backup(file, output_path, change_archive=bytes, **changes):
    """Write a backup with a valid checksum and modified contents."""
    data = file.read_bytes()
    metadata = verify_backup(io.BytesIO(data), file)
    with output_path.open("wb") as target:
        writer = BackupWriter(target)
        writer.copy_archive(io.BytesIO(change_archive(data[: data.rindex(b'{"revision"')])))
        writer.write_footer(metadata | changes)
    return output_path


def test_a_new_server_resumes_from_a_backup(backup, tmp_path):
    assert "the site shop" in backup.backup_output
    run_probetrack("restore", backup.file, "--data-dir", tmp_path)

    with start_server(tmp_path) as server:
        assert export_positions(server) == backup.positions
        operator_headers = {"Authorization": f"Bearer {backup.token}"}
        assert server.api.get("/sites/shop/devices", headers=operator_headers).status_code == 200
        server.run_command("replay", backup.readings, "--site", "shop")
        assert export_positions(server) == backup.positions
        later_readings = write_readings(
            tmp_path / "later.csv", make_room_walks(2, start=START_TIME_S + 9_000)
        )
        server.run_command("replay", later_readings, "--site", "shop")
        assert len(export_positions(server)) > 1.5 * len(backup.positions) > 10_000


def test_a_backup_is_private_and_has_no_keys_or_live_state(backup):
    assert backup.file.stat().st_mode & 0o777 == 0o600
    script = subprocess.check_output(
        [ensure_executable("pg_restore"), "-f", "-", backup.file], text=True
    )
    assert "COPY public.sites " in script
    assert not any(key.key.hex() in script for key in backup.keys)
    assert not any(f"COPY public.{table} " in script for table in list_excluded_tables())


def test_restore_needs_the_server_stopped(backup, settings):
    assert backup.restore_result.returncode and "running" in backup.restore_result.stderr
    with open_database(settings, "probetrack 1a2b"), pytest.raises(ServiceError, match="stop them"):
        restore_database(settings, backup.file, overwrite=True)


def test_a_stopped_server_is_backed_up_through_a_pipe_into_an_external_database(backup, settings):
    def run_command(*arguments, data=None, **environment):
        command_line = [sys.executable, "-m", "probetrack", *arguments]
        return subprocess.check_output(
            command_line, input=data, env=build_environment(**environment)
        )

    data = run_command("backup", "--out", "/dev/stdout", "--data-dir", backup.directory / "data")
    environment_variables = {"PROBETRACK_DATABASE_URL": settings.database_url}
    run_command(
        "restore", "/dev/stdin", "--data-dir", settings.data_dir, data=data, **environment_variables
    )

    with open_database(settings) as database:
        assert query_scalars(database, "SELECT count(*) FROM positions") == [
            backup.positions.count("\n") - 1
        ]
    assert not (backup.directory / "data/services/postgres/data/postmaster.pid").exists()


def test_data_is_replaced_only_with_overwrite(backup, settings, tmp_path):
    add_site(settings, "museum")
    assert create_backup(settings, tmp_path / "before") == ["museum"]

    with pytest.raises(InputError, match="--overwrite"):
        restore_database(settings, backup.file, overwrite=False)
    assert list_site_ids(settings) == ["museum"]
    restore_database(settings, backup.file, overwrite=True)
    assert list_site_ids(settings) == ["shop"]
    restore_database(settings, tmp_path / "before", overwrite=True)
    assert list_site_ids(settings) == ["museum"]


def test_another_programs_tables_are_never_replaced(backup, settings):
    with open_database(settings) as database, database.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE invoices (id int)")
    with pytest.raises(InputError, match="invoices"):
        restore_database(settings, backup.file, overwrite=True)


def test_a_damaged_file_loses_nothing(backup, settings, tmp_path):
    add_site(settings, "museum")
    valid_bytes, damaged_path = backup.file.read_bytes(), tmp_path / "bad"
    offsets = [*np.random.default_rng(0).integers(0, len(valid_bytes), 20), *range(-60, 0)]
    damaged = [
        b"",
        b"time,device\n",
        valid_bytes + b"\n",
        *(valid_bytes[:offset] for offset in offsets),
    ]
    damaged += [
        valid_bytes[:p] + bytes([valid_bytes[p] ^ 1]) + valid_bytes[p:][1:] for p in offsets
    ]
    for data in damaged:
        damaged_path.write_bytes(data)
        with pytest.raises(InputError, match=r"bad: .*(damaged|cut short)"):
            restore_database(settings, damaged_path, overwrite=True)
    with pytest.raises(InputError, match="newer probetrack"):
        restore_database(
            settings, rewrite_backup(backup.file, damaged_path, revision="9999"), overwrite=True
        )
    assert list_site_ids(settings) == ["museum"]


def test_a_restore_that_fails_halfway_loses_nothing(backup, settings, tmp_path):
    add_site(settings, "museum")
    truncated = rewrite_backup(backup.file, tmp_path / "cut", lambda archive: archive[:-2_000])
    invalid = rewrite_backup(backup.file, tmp_path / "refused", runs='[{"site": 99}]')
    for file, failed_step in (truncated, "pg_restore"), (invalid, "the restore"):
        with pytest.raises(ServiceError, match=f"{failed_step} failed"):
            restore_database(settings, file, overwrite=True)
        assert list_site_ids(settings) == ["museum"]


def test_an_older_backup_is_migrated(settings, tmp_path):
    with open_database(settings) as database:
        with database.begin() as connection:
            command.upgrade(build_alembic_config(connection), "0003")
        create_backup(settings, tmp_path / "old")
        migrate_database(database)
        head_revision = query_scalars(database, "SELECT version_num FROM alembic_version")

        restore_database(settings, tmp_path / "old", overwrite=False)

        assert (
            query_scalars(database, "SELECT version_num FROM alembic_version")
            == head_revision
            != ["0003"]
        )
        assert query_scalars(database, "SELECT count(*) FROM events") == [0]


def test_a_failed_backup_keeps_the_previous_one(settings, tmp_path):
    (output_path := tmp_path / "night").write_text("previous")
    with pytest.raises(InputError, match="nothing to copy"):
        create_backup(settings, output_path)
    add_site(settings, "museum")
    with open_database(settings) as database, database.begin() as connection:
        connection.exec_driver_sql("REVOKE SELECT ON models FROM current_user")
    with pytest.raises(ServiceError, match=r"pg_dump failed.*permission denied"):
        create_backup(settings, output_path)
    result = run_probetrack(
        "backup", "--out", output_path, "--data-dir", tmp_path / "none", check=False
    )
    assert "no server has run" in result.stderr
    assert [file.read_text() for file in tmp_path.glob("*night*")] == ["previous"]
