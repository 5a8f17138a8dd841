"""Back up the database to a file, and restore it."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import psycopg
import sqlalchemy as sa
from alembic.script import ScriptDirectory
from psycopg.conninfo import make_conninfo

from probetrack.application.carry_over import ReplacedDatabase
from probetrack.common.errors import InputError, ServiceError
from probetrack.config import Settings
from probetrack.connections import connect_database
from probetrack.files.backup_file import BackupWriter, verify_backup
from probetrack.files.disk import write_atomically
from probetrack.runtime.binaries import ensure_executable
from probetrack.runtime.server import run_embedded_services
from probetrack.service_directories import POSTGRES, open_descriptor_path
from probetrack.store.destinations import list_decryption_errors
from probetrack.store.migrate import build_alembic_config, upgrade_schema
from probetrack.store.policy import get_policy
from probetrack.store.schema import load_schema

# Not "probetrack...", by which a running server is recognised.
_PROCESS_NAME = "backup of probetrack"
# These rows of `runs` are backed up, because they make the replay of a file idempotent.
_SELECT_FINISHED_RUNS = "SELECT coalesce(json_agg(runs), '[]')::text FROM runs WHERE finished"
_SELECT_TABLES = """
    SELECT c.oid::regclass::text FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE relkind IN ('r', 'p') AND NOT relispartition AND nspname !~ '^(pg_|information_schema$)'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = c.oid AND deptype = 'e')
"""
_COUNT_SERVER_CONNECTIONS = """
    SELECT count(*) FROM pg_stat_activity
    WHERE datname = current_database() AND starts_with(application_name, 'probetrack')
"""
_INSERT_RUNS = "INSERT INTO runs SELECT * FROM json_populate_recordset(NULL::runs, :runs ::json)"
# A line of `pg_restore --list`. 1259 is the object id of the catalog pg_class.
_TABLE_ENTRY = re.compile(r"; 1259 (?P<oid>\d+) TABLE \S+ (?P<name>\S+)")
_COPY_STATEMENT = re.compile(rb"COPY .* FROM stdin;\n")
# psql's meta-commands, and a setting that servers before version 17 do not know.
_SKIPPED_LINES = (b"\\restrict ", b"\\unrestrict ", b"SET transaction_timeout")
_COPY_BUFFER_BYTES = 2**20


class RestoreReport(NamedTuple):
    site_ids: list[str]
    # Credentials of the backup that had been revoked in the replaced database, and were deleted.
    revoked_credentials: list[str]
    # Credentials that are valid again because the replaced database had no record of them.
    unverified_credentials: list[str]
    decryption_errors: list[str]


def list_excluded_tables() -> list[str]:
    """Return the names of the tables whose rows a backup omits."""
    return [table.name for table in load_schema().sorted_tables if not get_policy(table).in_backup]


def create_backup(settings: Settings, output_path: Path) -> list[str]:
    """Write a consistent snapshot, and return its site ids. The server may be running."""
    with ExitStack() as stack:
        try:
            database = connect_database(settings, _PROCESS_NAME)
            stack.callback(database.dispose)
        except ServiceError:
            if settings.database_url or not (_get_postgres_directory(settings) / "data").exists():
                raise
            database = stack.enter_context(_open_database(settings))
        stack.callback(os.umask, os.umask(0o077))
        writer = BackupWriter(stack.enter_context(write_atomically(output_path)))
        connection = stack.enter_context(database.connect())
        connection.execution_options(isolation_level="REPEATABLE READ")
        if "alembic_version" not in connection.scalars(sa.text(_SELECT_TABLES)).all():
            raise InputError("the database holds no probetrack tables, so there is nothing to copy")
        metadata = {
            "revision": connection.scalar(sa.text("SELECT version_num FROM alembic_version")),
            "runs": connection.scalar(sa.text(_SELECT_FINISHED_RUNS)),
            "sites": connection.scalars(sa.text("SELECT id FROM sites ORDER BY id")).all(),
        }
        options = [
            f"--snapshot={connection.scalar(sa.select(sa.func.pg_export_snapshot()))}",
            *("--format=custom", "--compress=zstd:1", "--exclude-extension=*"),
            *(f"--exclude-table-data={table}" for table in list_excluded_tables()),
        ]
        connection_options = _build_connection_options(settings, database)
        with _run_postgres_program(
            "pg_dump", *options, stdout=subprocess.PIPE, **connection_options
        ) as dump:
            assert dump.stdout is not None
            writer.copy_archive(dump.stdout)
        writer.write_footer(metadata)
        return list(metadata["sites"])


def restore_database(settings: Settings, path: Path, *, overwrite: bool) -> RestoreReport:
    """Load, migrate, and carry over revocations and erasures, all in one transaction."""
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if not file.seekable():  # A pipe. All of it must be checked before any is used.
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        metadata = verify_backup(file, path)
        database = stack.enter_context(_open_database(settings))
        try:
            with database.begin() as connection:
                report = _replace_database(
                    connection, settings, file, metadata, overwrite=overwrite
                )
        except (psycopg.Error, sa.exc.DBAPIError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise ServiceError(f"the restore failed, and nothing was changed: {cause}") from None
        with database.begin() as connection:
            connection.exec_driver_sql("ANALYZE")
        return report


def _replace_database(
    connection: sa.Connection,
    settings: Settings,
    archive: IO[bytes],
    metadata: dict[str, Any],
    *,
    overwrite: bool,
) -> RestoreReport:
    scripts = ScriptDirectory.from_config(build_alembic_config(connection))
    if metadata["revision"] not in {script.revision for script in scripts.walk_revisions()}:
        raise InputError("the backup was made by a newer probetrack; upgrade this one first")
    tables = _list_replaceable_tables(connection, overwrite=overwrite)
    replaced = ReplacedDatabase(connection, tables, metadata["revision"], _read_table_oids(archive))
    _load_archive(connection, archive, tables)
    connection.execute(sa.text(_INSERT_RUNS), {"runs": metadata["runs"]})
    upgrade_schema(connection, settings)
    replaced.check_lineage()
    revoked = replaced.carry_over_revocations()
    unverified = replaced.list_unverified_credentials()
    replaced.carry_over_erasures(time.time())
    errors = list_decryption_errors(connection, settings)
    return RestoreReport(metadata["sites"], revoked, unverified, errors)


def _list_replaceable_tables(connection: sa.Connection, *, overwrite: bool) -> list[str]:
    if connection.scalar(sa.text(_COUNT_SERVER_CONNECTIONS)):
        raise ServiceError("a server or worker is using the database; stop them all first")
    tables = list(connection.scalars(sa.text(_SELECT_TABLES)))
    if foreign_tables := sorted({*tables} - {*load_schema().tables, "alembic_version"}):
        raise InputError(
            f"the database has a table that is not probetrack's ({foreign_tables[0]});"
            " restore into a database of its own"
        )
    for table in {"sites", "tokens"}.intersection(tables):
        if not overwrite and connection.scalar(sa.text(f"SELECT EXISTS (SELECT FROM {table})")):
            raise InputError("the database already holds data; --overwrite replaces all of it")
    return tables


def _read_table_oids(archive: IO[bytes]) -> dict[str, int]:
    """Return, by name, the object id that each table had in the database that was dumped."""
    os.lseek(archive.fileno(), 0, os.SEEK_SET)
    with _run_postgres_program(
        "pg_restore", "--list", stdin=archive, stdout=subprocess.PIPE
    ) as process:
        listing = process.communicate()[0].decode(errors="replace")
    return {match["name"]: int(match["oid"]) for match in _TABLE_ENTRY.finditer(listing)}


def _load_archive(connection: sa.Connection, archive: IO[bytes], old_tables: list[str]) -> None:
    """Replace `old_tables` with the archive's, in the transaction of `connection`."""
    os.lseek(archive.fileno(), 0, os.SEEK_SET)
    for table in old_tables:
        connection.exec_driver_sql(f"DROP TABLE {table} CASCADE")
    connection.exec_driver_sql("DROP SCHEMA IF EXISTS analytics CASCADE")  # It holds only views.
    script_options = ["--file=-", "--clean", "--if-exists", "--no-owner", "--no-privileges"]
    with _run_postgres_program(
        "pg_restore", *script_options, stdin=archive, stdout=subprocess.PIPE
    ) as script:
        assert script.stdout is not None
        _execute_script(connection, script.stdout)
    connection.exec_driver_sql("RESET ALL")  # The script empties search_path.


def _execute_script(connection: sa.Connection, script: IO[bytes]) -> None:
    """Run pg_restore's output. psql would need a transaction of its own."""
    driver_connection = connection.connection.driver_connection
    assert isinstance(driver_connection, psycopg.Connection)
    statements: list[bytes] = []
    with driver_connection.cursor() as cursor:
        for line in script:
            if _COPY_STATEMENT.fullmatch(line):
                cursor.execute(b"".join(statements), prepare=False)
                statements.clear()
                with cursor.copy(line) as copy:
                    _copy_rows(script, copy)
            elif not line.startswith(_SKIPPED_LINES):
                statements.append(line)
        cursor.execute(b"".join(statements), prepare=False)


def _copy_rows(script: IO[bytes], copy: psycopg.Copy) -> None:
    buffer = bytearray()
    for row in takewhile(lambda line: line != b"\\.\n", script):
        buffer += row
        if len(buffer) >= _COPY_BUFFER_BYTES:
            copy.write(buffer.take_bytes())
    copy.write(buffer.take_bytes())


@contextmanager
def _run_postgres_program(
    name: str, *arguments: str, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a PostgreSQL program. If it fails, raise ServiceError with its first error line."""
    command = [ensure_executable(name), *arguments, *options.pop("connection", [])]
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stderr=log, **options) as process:
            yield process
        if process.returncode:
            log.seek(0)
            cause = log.read().decode(errors="replace").strip().partition("\n")[0]
            raise ServiceError(f"{name} failed, and nothing was changed: {cause}")


def _build_connection_options(settings: Settings, database: sa.Engine) -> dict[str, Any]:
    """Return the options of `_run_postgres_program` that connect to `database`."""
    _, parameters = database.dialect.create_connect_args(database.url)
    parameters = {name: value for name, value in parameters.items() if name != "context"}
    # Arguments can be read by every user of the machine, and the environment cannot.
    password = {"PGPASSWORD": parameters.pop("password")} if "password" in parameters else {}
    return {
        "connection": ["--no-password", f"--dbname={make_conninfo(**parameters)}"],
        "env": os.environ | password,
        "pass_fds": []
        if settings.database_url
        else [open_descriptor_path(_get_postgres_directory(settings))[1]],
    }


@contextmanager
def _open_database(settings: Settings) -> Iterator[sa.Engine]:
    """Connect, first starting the embedded Postgres if there is no URL. Redis is not needed."""
    with run_embedded_services(replace(settings, redis_url="")):
        database = connect_database(settings, _PROCESS_NAME)
        try:
            yield database
        finally:
            database.dispose()


def _get_postgres_directory(settings: Settings) -> Path:
    return settings.data_dir / "services" / POSTGRES
