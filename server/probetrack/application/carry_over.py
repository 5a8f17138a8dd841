"""Apply to a restored backup the revocations and erasures of the database that it replaces.

Both are logged. Release 0.2.0 logged neither, so for its backups they are inferred from the rows
that the replaced database lacks. That is valid only if the replaced database once held all of the
backup's rows, that is, if the backup was dumped from the very tables that it replaces.
"""

from collections.abc import Collection, Mapping
from itertools import batched
from typing import Any

import sqlalchemy as sa

from probetrack.analytics.area_matching import match_floors
from probetrack.application.enrolment import enrol_address, unenrol_address
from probetrack.common.identifiers import encode_device_name
from probetrack.site.plan import Site
from probetrack.store.enrolled import Enrolment, list_enrolments
from probetrack.store.erasure import delete_expired_rows, erase_devices
from probetrack.store.lineage import has_saved_fingerprint, save_fingerprints
from probetrack.store.revocation_log import CREDENTIAL_TABLES, describe_rows, revoke_rows
from probetrack.store.sites import StoredSite, list_sites, load_site, save_site
from probetrack.store.zone_erasures import request_zone_erasure

# The columns that are copied to a temporary table `replaced_NAME`. The replaced database is not
# migrated first, so they must be the same in every revision that has the table.
_SNAPSHOT_COLUMNS = {
    "sites": {"key": "int", "id": "text", "plan": "jsonb", "revision": "int", "enrolment": "int"},
    "tokens": {"hash": "bytea"},
    "join_tokens": {"hash": "bytea"},
    "sources": {"hash": "bytea"},
    "destinations": {"id": "int"},
    "enrolled": {"site": "int", "address": "bytea", "name": "text"},
    "database_ids": {"id": "uuid"},
    "revocation_log": {"hash": "bytea"},
    "erasure_log": {"site_id": "text", "number": "bigint", "erased": "timestamptz"},
    "zone_erasures": {"site": "int", "revision": "int", "zones": "text[]", "plan": "jsonb"},
    "positions": {"site": "int", "visit": "bigint"},
    "late_readings": {"site": "int", "device": "bigint"},
}
_FIRST_REVISION_WITH_LOGS = "0010"
# Large tables, which are read only for a backup from before that revision.
_INFERENCE_TABLES = {"positions", "late_readings"}
_IS_MISSING_CREDENTIAL = "hash NOT IN (SELECT hash FROM replaced_{table})"
_IS_MISSING_DESTINATION = """
    id NOT IN (SELECT id FROM replaced_destinations)
    AND site IN (SELECT sites.key FROM sites JOIN replaced_sites USING (id))
"""
_MERGE_ERASURE_LOG = """
    INSERT INTO erasure_log (site_id, number, erased) SELECT * FROM replaced_erasure_log
    ON CONFLICT DO NOTHING RETURNING site_id, number
"""
# Repeating an erasure logs it again, with the time of this transaction. A backup made after the
# original erasure would lack that entry, and so lose the device's later data.
_DELETE_REPEATED_LOG_ENTRIES = """
    DELETE FROM erasure_log WHERE erased = now()
    AND (site_id, number) IN (SELECT site_id, number FROM replaced_erasure_log)
"""
_SELECT_MISSING_DEVICES = """
    SELECT device FROM positions AS p
    LEFT JOIN replaced_positions AS r ON r.site = :replaced_key AND r.visit = p.visit
    WHERE p.site = :key AND opens GROUP BY device HAVING count(r.visit) = 0
    UNION (
        SELECT device FROM late_readings WHERE site = :key
        EXCEPT SELECT device FROM replaced_late_readings WHERE site = :replaced_key
        EXCEPT SELECT device FROM positions WHERE site = :key AND opens
    )
"""
_LOG_ERASURES = """
    INSERT INTO erasure_log (site_id, number) SELECT :site_id, unnest(CAST(:devices AS bigint[]))
"""
_ERASURE_BATCH_SIZE = 10_000


class ReplacedDatabase:
    """A snapshot, taken before the tables are dropped, that lasts until the transaction ends.

    `backup_oids` has, by name, the Postgres object id of each table that the backup was dumped
    from. Call the methods after the backup is loaded and migrated.
    """

    def __init__(
        self,
        connection: sa.Connection,
        tables: Collection[str],
        backup_revision: str,
        backup_oids: Mapping[str, int],
    ) -> None:
        self._connection = connection
        predates_logs = backup_revision < _FIRST_REVISION_WITH_LOGS
        # Every restore creates the tables again, with new object ids.
        self._may_infer = predates_logs and all(
            table in tables and backup_oids.get(table) == self._get_table_oid(table)
            for table in ("sites", "tokens")
        )
        self._last_ids = {
            table: connection.scalar(
                sa.select(
                    sa.func.pg_sequence_last_value(sa.func.pg_get_serial_sequence(table, "id"))
                )
            )
            for table in ("tokens", "destinations")
            if table in tables
        }
        copied_tables = set(tables) if predates_logs else set(tables) - _INFERENCE_TABLES
        save_fingerprints(connection, copied_tables)
        for table, columns in _SNAPSHOT_COLUMNS.items():
            definition = ", ".join(f"{name} {type_}" for name, type_ in columns.items())
            self._execute(f"CREATE TEMPORARY TABLE replaced_{table} ({definition}) ON COMMIT DROP")
            if table in copied_tables:
                rows = f"SELECT DISTINCT {', '.join(columns)} FROM {table}"
                self._execute(f"INSERT INTO replaced_{table} {rows}")

    def check_lineage(self) -> None:
        """Use only the logs of a database that is unrelated to the backup. Call this first."""
        if has_saved_fingerprint(self._connection):
            self._merge_table("database_ids")
        else:
            self._may_infer = False
            self._execute("DELETE FROM replaced_sites")

    def carry_over_revocations(self) -> list[str]:
        """Delete the credentials and destinations that were revoked, and describe them."""
        self._merge_table("revocation_log")
        is_missing = {"destinations": _IS_MISSING_DESTINATION}
        is_missing |= {t: _IS_MISSING_CREDENTIAL.format(table=t) for t in CREDENTIAL_TABLES}
        revoked = []
        for table, condition in is_missing.items():
            is_inferred = condition if self._may_infer else "false"
            revoked += revoke_rows(self._connection, table, is_inferred)
        # Ids must not be reused: a token's names its Redis user, and a destination's is logged.
        for table, last_id in self._last_ids.items():
            if last_id:
                sequence = f"pg_get_serial_sequence('{table}', 'id')"
                latest = f"greatest(pg_sequence_last_value({sequence}), :last_id)"
                self._execute(f"SELECT setval({sequence}, {latest})", last_id=last_id)
        return revoked

    def list_unverified_credentials(self) -> list[str]:
        """Describe the restored credentials that the replaced database has no record of."""
        descriptions = []
        for table in CREDENTIAL_TABLES:
            is_missing = _IS_MISSING_CREDENTIAL.format(table=table)
            descriptions += describe_rows(self._connection, table, is_missing)
        return descriptions

    def carry_over_erasures(self, now: float) -> None:
        """Repeat its exclusions and erasures, and keep its private zones and shorter retention."""
        new_entries = self._execute(_MERGE_ERASURE_LOG).all()
        for site in list_sites(self._connection):
            erased_devices = {number for site_id, number in new_entries if site_id == site.id}
            query = "SELECT * FROM replaced_sites WHERE id = :id"
            replaced = self._execute(query, id=site.id).first()
            query = "SELECT address, name FROM replaced_enrolled WHERE site = :key"
            rows = self._execute(query, key=replaced.key) if replaced else ()
            enrolments = {Enrolment(*row) for row in rows}
            if replaced and self._may_infer:
                inferred = self._infer_erasures(site, replaced.key, replaced.enrolment, enrolments)
                self._execute(_LOG_ERASURES, site_id=site.id, devices=list(inferred))
                erased_devices |= inferred
            self._repeat_erasures(site, erased_devices, enrolments, now)
            if replaced:
                replaced_plan = Site.model_validate(replaced.plan)
                self._keep_privacy_settings(site, replaced_plan, replaced.revision, now)
                self._repeat_zone_erasures(site, replaced.key)
                self._raise_counter(site, "enrolment", replaced.enrolment)
        self._execute(_DELETE_REPEATED_LOG_ENTRIES)

    def _infer_erasures(
        self, site: StoredSite, replaced_key: int, change_count: int, enrolments: set[Enrolment]
    ) -> set[int]:
        """Return the devices that only the backup has, if enrolments were changed after it."""
        query = "SELECT enrolment FROM sites WHERE key = :key"
        if change_count <= self._execute(query, key=site.key).scalar_one():
            return set()
        removed = self._list_enrolments(site) - enrolments
        named_devices = {encode_device_name(name) for _, name, _ in removed if name is not None}
        missing = self._execute(_SELECT_MISSING_DEVICES, key=site.key, replaced_key=replaced_key)
        return named_devices.union(missing.scalars())

    def _repeat_erasures(
        self, site: StoredSite, erased_devices: set[int], enrolments: set[Enrolment], now: float
    ) -> None:
        for devices in batched(erased_devices, _ERASURE_BATCH_SIZE, strict=False):
            erase_devices(self._connection, site.key, list(devices))
        restored = self._list_enrolments(site)
        for address, name, _ in restored - enrolments:
            if name is not None and encode_device_name(name) in erased_devices:
                unenrol_address(self._connection, site.key, address)
        for enrolment in enrolments - restored:
            if enrolment.name is None:
                enrol_address(self._connection, site, enrolment, now)

    def _list_enrolments(self, site: StoredSite) -> set[Enrolment]:
        """Reset each category to the default: a change of category is not an erasure."""
        return {Enrolment(e.address, e.name) for e in list_enrolments(self._connection, site.key)}

    def _keep_privacy_settings(
        self, site: StoredSite, replaced_plan: Site, replaced_revision: int, now: float
    ) -> None:
        plan, privacy = site.plan, site.plan.privacy
        zones = {zone.id: zone for zone in plan.zones}
        floor_ids = match_floors(plan, replaced_plan)
        zones |= {
            zone.id: zone.model_copy(update={"floor": floor_ids[zone.floor]})
            for zone in replaced_plan.zones
            if zone.private and zone.floor in floor_ids
        }
        # A plan with a lower revision came from an older backup, so its profile is out of date.
        is_shortened = (
            replaced_plan.privacy.retention_s < privacy.retention_s
            and replaced_revision >= site.revision
        )
        if is_shortened:
            privacy = privacy.model_copy(update={"profile": replaced_plan.privacy.profile})
            delete_expired_rows(self._connection, site.key, privacy, now)
            self._raise_counter(site, "revision", replaced_revision)
        if (list(zones.values()), privacy) != (plan.zones, plan.privacy):
            changes = {"zones": list(zones.values()), "privacy": privacy}
            save_site(self._connection, site.id, plan.model_copy(update=changes))

    def _repeat_zone_erasures(self, site: StoredSite, replaced_key: int) -> None:
        """Repeat the erasures requested after the backup, also of zones that are public again."""
        query = """
            SELECT revision, zones, plan FROM replaced_zone_erasures
            WHERE site = :key AND revision > :revision AND plan IS NOT NULL ORDER BY revision
        """
        for request in self._execute(query, key=replaced_key, revision=site.revision).all():
            floor_ids = dict(zip(site.plan.floor_keys, site.plan.floor_ids, strict=True))
            zones = [
                zone.model_copy(update={"floor": floor_ids[zone.floor]})
                for zone in Site.model_validate(request.plan).zones
                if zone.id in request.zones and zone.floor in floor_ids
            ]
            # Save the plan as the request's revision, which dates it for any later restore.
            self._raise_counter(site, "revision", request.revision - 1)
            plan = load_site(self._connection, site.id).plan
            save_site(self._connection, site.id, plan)
            erased_plan = plan.model_copy(update={"zones": zones})
            request_zone_erasure(self._connection, site.key, erased_plan)

    def _raise_counter(self, site: StoredSite, column: str, minimum: int) -> None:
        update = f"UPDATE sites SET {column} = greatest({column}, :minimum) WHERE key = :key"
        self._execute(update, minimum=minimum, key=site.key)

    def _merge_table(self, table: str) -> None:
        self._execute(f"INSERT INTO {table} SELECT * FROM replaced_{table} ON CONFLICT DO NOTHING")

    def _get_table_oid(self, table: str) -> int:
        return int(self._execute("SELECT to_regclass(:table)::oid", table=table).scalar_one())

    def _execute(self, statement: str, **parameters: object) -> sa.Result[*tuple[Any, ...]]:
        return self._connection.execute(sa.text(statement), parameters)
