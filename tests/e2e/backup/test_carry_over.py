"""Revocations and erasures across a restore, and secrets across the upgrade from 0007."""

import secrets
import subprocess
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from alembic import command

from probetrack.application.carry_over import ReplacedDatabase
from probetrack.application.enrolment import enrol_address, unenrol_address
from probetrack.common.errors import ServiceError
from probetrack.common.identifiers import encode_device_name
from probetrack.runtime.backup import create_backup, restore_database
from probetrack.runtime.binaries import ensure_executable
from probetrack.site.days import get_key_day_bounds
from probetrack.site.plan import Zone
from probetrack.site.privacy import Privacy
from probetrack.store.destinations import decrypt_destination
from probetrack.store.enrolled import Enrolment, list_enrolments
from probetrack.store.keys import DAYS_AHEAD
from probetrack.store.migrate import build_alembic_config, migrate_database
from probetrack.store.sites import delete_site, load_site, save_site
from probetrack.store.sniffers import create_credentials, issue_join_token
from probetrack.store.sources import create_source
from probetrack.store.tokens import create_token
from probetrack.store.zone_eraser import ZoneEraser
from probetrack.store.zone_erasures import list_zone_erasures, start_zone_erasures
from probetrack_sniffer.protocol.pseudonyms import KEY_BYTES, Pseudonymizer
from tests.support.databases import open_database, query_scalars
from tests.support.rooms import ROOM
from tests.support.servers import run_probetrack

CART, BADGE, VISITOR = (bytes([0, 0, 0x5E, 0, 0x53, index]) for index in range(3))
CART_VISIT, BADGE_VISIT, VISITOR_VISIT, OTHER_VISIT = 1, 2, 3, 4
URL = "https://user:PASSWORD@hooks.example:443/PATH?token=QUERY"
SECRET = "whsec_SIGNING"
PRIVATE_ZONE = Zone(id="wc", floor="0", polygon=[(0, 0), (6, 0), (6, 15), (0, 15)], private=True)
INSERT_POSITION = """
    INSERT INTO positions VALUES
    (now(), :time, :device, :visit, :x, 7, 0.5, 1, 0, true, false, '0', 'ukf', NULL, '')
"""
REVOKE = """
    DELETE FROM tokens WHERE name IN ('revoked', 's1');
    DELETE FROM join_tokens WHERE sniffer = 's3';
    DELETE FROM sources WHERE name = 'revoked';
    DELETE FROM destinations WHERE name = 'revoked';
"""
# What release 0.2.0 leaves after `erase_devices_now`.
ERASE_AT_0007 = f"""
    DELETE FROM enrolled WHERE name = 'badge';
    INSERT INTO enrolled VALUES (1, decode('{VISITOR.hex()}', 'hex'), NULL);
    DELETE FROM positions WHERE visit IN ({BADGE_VISIT}, {VISITOR_VISIT});
    UPDATE sites SET enrolment = enrolment + 2;
"""


@pytest.fixture
def database(settings):
    """Revision 0007, with two of each credential and one visit of each of four devices."""
    with open_database(settings) as engine:
        with engine.begin() as connection:
            command.upgrade(build_alembic_config(connection), "0007")
            insert_site = (
                "INSERT INTO sites (id, plan, revision, roster) VALUES ('shop', %s, 1, %s)"
            )
            connection.exec_driver_sql(insert_site, (ROOM.model_dump_json(), ROOM.sniffer_ids))
            add_credentials(connection)
            add_visits(connection)
        yield engine


def add_credentials(connection):
    for name in "kept", "revoked":
        create_token(connection, name, "operator", "shop")
        create_source(connection, 1, name, "find3", delay_s=1, validator=None)
        insert = "INSERT INTO destinations (site, name, url, secret) VALUES (1, %s, %s, %s)"
        connection.exec_driver_sql(insert, (name, URL, SECRET))
    for joined, not_joined in ("s0", "s2"), ("s1", "s3"):
        create_credentials(connection, "shop", joined)
        issue_join_token(connection, 1, not_joined, time.time() + 3_600)


def add_visits(connection):
    now = time.time()
    for enrolment in (CART, "cart"), (BADGE, "badge"):
        connection.exec_driver_sql("INSERT INTO enrolled VALUES (1, %s, %s)", enrolment)
    # Plain SQL, because the store's functions need the current schema.
    keys, end = [secrets.token_bytes(KEY_BYTES) for _ in range(DAYS_AHEAD + 1)], now
    for key in keys:
        start, end = get_key_day_bounds(end, ROOM.day_schedule)
        insert = "INSERT INTO site_keys VALUES (1, %s, %s, %s)"
        connection.exec_driver_sql(insert, (start, end, key))
    pseudonym = Pseudonymizer(keys[0]).hash_address(VISITOR)
    today = datetime.fromtimestamp(now, UTC).date()
    for day in today, today + timedelta(1):
        connection.exec_driver_sql(
            f"CREATE TABLE positions_{day:%Y%m%d} PARTITION OF positions"
            f" FOR VALUES FROM ('{day} 00:00Z') TO ('{day + timedelta(1)} 00:00Z')"
        )
    for visit, device in enumerate([*map(encode_device_name, ["cart", "badge"]), pseudonym, 99], 1):
        row = {"time": now, "device": device, "visit": visit, "x": 4 * visit}
        connection.execute(sa.text(INSERT_POSITION), row)


def erase_devices_now(database):
    with database.begin() as connection:
        unenrol_address(connection, 1, BADGE)
        enrol_address(
            connection, load_site(connection, "shop"), Enrolment(VISITOR, None), time.time()
        )


def execute_sql(database, statements):
    with database.begin() as connection:
        connection.exec_driver_sql(statements)


def run_zone_erasures(database):
    """Do what the worker does when it starts."""
    with database.begin() as connection:
        start_zone_erasures(connection, 1, [e.id for e in list_zone_erasures(connection, 1)])
        for erasure in list_zone_erasures(connection, 1):
            assert not ZoneEraser(connection, 1, erasure).erase_batch(connection)


def list_visits(database):
    return query_scalars(database, "SELECT visit FROM positions ORDER BY visit")


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "night.backup"


@pytest.mark.parametrize("upgrade", ["before the backup", "before erasure", "after", "never"])
def test_revocations_and_erasures_survive_a_restore(database, settings, backup_path, upgrade):
    if upgrade == "before the backup":
        migrate_database(database, settings)
    create_backup(settings, backup_path)
    execute_sql(database, REVOKE)
    if upgrade.startswith("before"):
        migrate_database(database, settings)
        erase_devices_now(database)
    else:
        execute_sql(database, ERASE_AT_0007)
    if upgrade == "after":
        migrate_database(database, settings)

    for _ in range(2):  # The second restore must not undo what the first carried over.
        report = restore_database(settings, backup_path, overwrite=True)

        assert report.revoked_credentials == [
            "destination 'revoked' for site shop",
            "operator token 'revoked' (id 2) for site shop",
            "sniffer token 's1' (id 4) for site shop",
            "join token of sniffer 's3' for site shop",
            "source 'revoked' for site shop",
        ]
        assert report.unverified_credentials == report.decryption_errors == []
        assert query_scalars(database, "SELECT name FROM tokens ORDER BY id") == ["kept", "s0"]
        assert query_scalars(database, "SELECT token FROM redis_logins") == [3]
        assert query_scalars(database, "SELECT sniffer FROM join_tokens") == ["s2"]
        assert query_scalars(database, "SELECT name FROM sources") == ["kept"]
        assert query_scalars(database, "SELECT name FROM destinations") == ["kept"]
        assert list_visits(database) == [CART_VISIT, OTHER_VISIT]
        with database.connect() as connection:
            assert list_enrolments(connection, 1) == [
                Enrolment(CART, "cart"),
                Enrolment(VISITOR, None),
            ]


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_lost_rows_are_not_treated_as_erasures(database, settings, backup_path, is_upgraded):
    if is_upgraded:
        migrate_database(database, settings)
    create_backup(settings, backup_path)
    execute_sql(database, "DELETE FROM positions; DELETE FROM enrolled")

    restore_database(settings, backup_path, overwrite=True)

    assert list_visits(database) == [CART_VISIT, BADGE_VISIT, VISITOR_VISIT, OTHER_VISIT]
    assert query_scalars(database, "SELECT name FROM enrolled ORDER BY name") == ["badge", "cart"]


def test_a_deleted_site_returns_without_credentials_or_erased_devices(
    database, settings, backup_path
):
    create_backup(settings, backup_path)
    migrate_database(database, settings)
    erase_devices_now(database)
    with database.begin() as connection:
        create_token(connection, "later", "viewer", "shop")
        delete_site(connection, 1)

    restore_database(settings, backup_path, overwrite=False)

    for table in "tokens", "redis_logins", "join_tokens", "sources":
        assert query_scalars(database, f"SELECT count(*) FROM {table}") == [0]
    assert list_visits(database) == [CART_VISIT, OTHER_VISIT]
    assert query_scalars(database, "SELECT name FROM enrolled") == ["cart"]
    with database.begin() as connection:
        assert create_token(connection, "new", "viewer", None)[0].id == 6


@pytest.mark.parametrize("profile", ["standard", "count-only"])
def test_a_private_zone_and_a_shorter_retention_survive_a_restore(
    database, settings, backup_path, profile
):
    create_backup(settings, backup_path)
    migrate_database(database, settings)
    changes = {"zones": [PRIVATE_ZONE], "privacy": Privacy(profile=profile)}
    with database.begin() as connection:
        save_site(connection, "shop", ROOM.model_copy(update=changes | {"name": "Renamed"}))

    restore_database(settings, backup_path, overwrite=True)
    run_zone_erasures(database)

    with database.connect() as connection:
        assert load_site(connection, "shop").plan == ROOM.model_copy(update=changes)
    outside_zone = [BADGE_VISIT, VISITOR_VISIT, OTHER_VISIT]
    assert list_visits(database) == (outside_zone if profile == "standard" else [])


def test_a_zone_that_is_public_again_stays_erased(database, settings, backup_path):
    create_backup(settings, backup_path)
    migrate_database(database, settings)
    with database.begin() as connection:
        for zone in PRIVATE_ZONE, PRIVATE_ZONE.model_copy(update={"private": False}):
            save_site(connection, "shop", ROOM.model_copy(update={"zones": [zone]}))

    for _ in range(2):
        restore_database(settings, backup_path, overwrite=True)
        run_zone_erasures(database)

        assert list_visits(database) == [BADGE_VISIT, VISITOR_VISIT, OTHER_VISIT]


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_restoring_an_older_backup_first_loses_nothing(
    database, settings, backup_path, is_upgraded
):
    older_path = backup_path.with_name("older.backup")
    if is_upgraded:
        migrate_database(database, settings)
    execute_sql(database, """UPDATE sites SET plan = plan || '{"privacy": {"profile": "short"}}'""")
    create_backup(settings, older_path)
    with database.begin() as connection:
        connection.exec_driver_sql("UPDATE sites SET plan = plan - 'privacy', revision = 2")
        create_token(connection, "later", "viewer", "shop")
        row = {"time": time.time(), "device": 100, "visit": 5, "x": 1}
        connection.execute(sa.text(INSERT_POSITION), row)
    create_backup(settings, backup_path)
    execute_sql(database, REVOKE)
    if is_upgraded:
        erase_devices_now(database)
    else:
        execute_sql(database, ERASE_AT_0007)

    restore_database(settings, older_path, overwrite=True)
    report = restore_database(settings, backup_path, overwrite=True)

    assert list_visits(database) == [CART_VISIT, OTHER_VISIT, 5]
    assert query_scalars(database, "SELECT name FROM tokens ORDER BY id") == ["kept", "s0", "later"]
    assert report.unverified_credentials == ["viewer token 'later' (id 5) for site shop"]
    with database.connect() as connection:
        assert load_site(connection, "shop").plan == ROOM


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_overwriting_an_unrelated_database_loses_nothing(
    database, settings, backup_path, is_upgraded
):
    if is_upgraded:
        migrate_database(database, settings)
    create_backup(settings, backup_path)
    execute_sql(database, "DROP SCHEMA public, analytics CASCADE; CREATE SCHEMA public")
    migrate_database(database, settings)
    with database.begin() as connection:
        plan = ROOM.model_copy(update={"privacy": Privacy(profile="count-only")})
        enrol_address(
            connection, save_site(connection, "shop", plan), Enrolment(CART, "x"), time.time()
        )
        create_token(connection, "unrelated", "admin", None)

    report = restore_database(settings, backup_path, overwrite=True)

    assert (report.revoked_credentials, len(report.unverified_credentials)) == ([], 8)
    assert query_scalars(database, "SELECT count(*) FROM destinations") == [2]
    assert list_visits(database) == [CART_VISIT, BADGE_VISIT, VISITOR_VISIT, OTHER_VISIT]


def test_a_replaced_join_token_stays_invalid(database, settings, backup_path):
    migrate_database(database, settings)
    create_backup(settings, backup_path)
    with database.begin() as connection:
        issue_join_token(connection, 1, "s2", time.time() + 3_600)

    report = restore_database(settings, backup_path, overwrite=True)

    assert report.revoked_credentials == ["join token of sniffer 's2' for site shop"]


def test_a_failure_while_carrying_over_changes_nothing(
    database, settings, backup_path, monkeypatch
):
    create_backup(settings, backup_path)
    execute_sql(database, REVOKE + ERASE_AT_0007)
    monkeypatch.setattr(
        ReplacedDatabase, "carry_over_erasures", lambda self, _: self._execute("SELECT 1 / 0")
    )

    with pytest.raises(ServiceError, match="nothing was changed: division by zero"):
        restore_database(settings, backup_path, overwrite=True)

    assert query_scalars(database, "SELECT version_num FROM alembic_version") == ["0007"]
    assert list_visits(database) == [CART_VISIT, OTHER_VISIT]


def test_restore_on_a_new_machine_reports_credentials_and_the_missing_key(
    database, settings, backup_path, tmp_path
):
    migrate_database(database, settings)
    create_backup(settings, backup_path)
    execute_sql(database, "DROP SCHEMA public, analytics CASCADE; CREATE SCHEMA public")

    output = run_probetrack(
        "restore",
        backup_path,
        "--data-dir",
        tmp_path / "new",
        PROBETRACK_DATABASE_URL=settings.database_url,
    ).stderr

    for expected in (
        "credentials are valid again",
        "operator token 'revoked' (id 2) for site shop",
        "sniffer token 's0' (id 3) for site shop",
        "join token of sniffer 's2' for site shop",
        "source 'kept' for site shop",
        "destination 'kept' for site shop: its secrets cannot be decrypted",
        f"cannot read the key file {tmp_path}/new/secret-key",
    ):
        assert expected in output
    assert len(list_visits(database)) == 4
    original_key = replace(settings, secret_key=settings.secret_key_file.read_text().strip())
    assert restore_database(original_key, backup_path, overwrite=True).decryption_errors == []


@pytest.mark.parametrize("path", ["upgrade", "restore"])
def test_plaintext_secrets_are_encrypted(database, settings, backup_path, path):
    if path == "upgrade":
        migrate_database(database, settings)
    else:
        create_backup(settings, backup_path)
        restore_database(settings, backup_path, overwrite=True)

    ciphertexts = query_scalars(database, "SELECT ciphertext FROM destinations")
    assert [decrypt_destination(settings, text) for text in ciphertexts] == [(URL, SECRET)] * 2
    create_backup(settings, backup_path)
    script = subprocess.check_output(
        [ensure_executable("pg_restore"), "-f", "-", backup_path], text=True
    )
    assert "https://hooks.example:443" in script
    key = settings.secret_key_file.read_text().strip()
    assert not [text for text in ("PASSWORD", "/PATH", "=QUERY", SECRET, key) if text in script]


def test_the_upgrade_revokes_sniffers_that_are_not_in_the_plan(database, settings):
    execute_sql(database, "UPDATE sites SET plan = plan #- '{sniffers,3}' #- '{sniffers,1}'")

    migrate_database(database, settings)

    assert query_scalars(database, "SELECT name FROM tokens ORDER BY id") == [
        "kept",
        "revoked",
        "s0",
    ]
    assert query_scalars(database, "SELECT token FROM redis_logins") == [3]
    assert query_scalars(database, "SELECT sniffer FROM join_tokens") == ["s2"]
    later_keys = "SELECT count(*) FROM site_keys WHERE start > extract(epoch FROM now()) + 300"
    assert query_scalars(database, later_keys) == [0]
