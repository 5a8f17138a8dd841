from importlib import import_module
from pkgutil import iter_modules

import pytest
import sqlalchemy as sa

import probetrack.store
from probetrack.runtime.backup import list_excluded_tables
from probetrack.store.partitions import list_partitioned_tables
from probetrack.store.policy import PROFILE_RETENTION, get_policy
from probetrack.store.schema import TABLE_MODULES, load_schema, metadata

TABLES = load_schema().tables


def test_table_modules_define_every_table():
    for module in iter_modules(probetrack.store.__path__):
        import_module(f"probetrack.store.{module.name}")

    listed_tables = {
        value.name
        for module_name in TABLE_MODULES
        for value in vars(import_module(module_name)).values()
        if isinstance(value, sa.Table)
    }

    assert listed_tables == set(metadata.tables)


@pytest.mark.parametrize("table", TABLES.values(), ids=list(TABLES))
def test_table_declares_a_policy_that_covers_its_device_columns(table):
    assert "policy" in table.info, "add info=declare_policy(...) to the table"
    policy, columns = get_policy(table), set(table.c.keys())

    if columns & {"device", "visit", "label"}:
        assert policy.erase_by
        assert policy.retention or not policy.in_backup
    assert set(policy.erase_by) <= columns
    assert {rule.time_column for rule in policy.retention} <= columns
    if policy.erase_by or policy.retention:
        assert "site" in columns


def test_partitioned_tables_expire_with_the_privacy_profile():
    assert {get_policy(table).retention for table in list_partitioned_tables()} == {
        (PROFILE_RETENTION,)
    }


def test_backups_omit_hashing_keys_and_worker_state():
    assert set(list_excluded_tables()) == {
        *("site_keys", "workers", "leases", "runs", "checkpoints", "journal"),
        *("whereabouts", "full_zones", "deliveries"),
    }
