"""The address hashing keys: one for each site and day, deleted when the day ends."""

import secrets
import time
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from probetrack.site.days import DaySchedule, FormerSchedule, get_key_day_bounds
from probetrack.site.privacy import DAY_S, MAX_RETENTION_DAYS
from probetrack.store.policy import RetentionRule, declare_policy
from probetrack.store.rollups import totals
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import StoredSite, load_site, lock_site, sites
from probetrack_sniffer.protocol.pseudonyms import KEY_BYTES, Pseudonymizer, derive_day_key

DAYS_AHEAD = 3
RENEWAL_GRACE_S = 300.0

site_keys = sa.Table(
    "site_keys",
    metadata,
    define_site_column(),
    sa.Column("start", sa.Double, primary_key=True),
    sa.Column("end", sa.Double, nullable=False),
    sa.Column("key", sa.LargeBinary, nullable=False),
    info=declare_policy(
        erase_by=[], retention=[RetentionRule("end", timedelta(0))], in_backup=False
    ),
)


class DayKey(NamedTuple):
    start: float
    end: float
    key: bytes


def ensure_day_keys(connection: sa.Connection, site: StoredSite, now: float) -> list[DayKey]:
    """Return the keys of the day of `now` and the next DAYS_AHEAD, generating missing ones."""
    lock_site(connection, site.key)
    query = sa.select(site_keys.c.start, site_keys.c.end, site_keys.c.key)
    query = query.where(site_keys.c.site == site.key, site_keys.c.end > now)
    stored_keys = [DayKey(*row) for row in connection.execute(query.order_by(site_keys.c.start))]
    keys: list[DayKey] = []
    while len(keys) <= DAYS_AHEAD:
        timestamp = keys[-1].end if keys else now
        if stored_keys and stored_keys[0].start <= timestamp:
            keys.append(stored_keys.pop(0))
            continue
        # The caller may have loaded `site` before a change of schedule.
        schedule = load_site(connection, site.id).plan.day_schedule
        start, end = get_key_day_bounds(timestamp, schedule)
        if stored_keys:  # A clock that was ahead deleted this day's key, but not later ones.
            end = min(end, stored_keys[0].start)
        keys.append(DayKey(keys[-1].end if keys else start, end, secrets.token_bytes(KEY_BYTES)))
        connection.execute(site_keys.insert().values(site=site.key, **keys[-1]._asdict()))
    return keys


def record_former_schedule(
    connection: sa.Connection, site_key: int, schedule: DaySchedule, now: float
) -> None:
    """Keep the replaced `schedule` in effect for the keys that were issued under it.

    Those keys are not revoked: an offline agent would still use them, and visits would then not
    be cut where its keys change. The caller must hold the site's lock.
    """
    last_key_end = sa.select(sa.func.max(site_keys.c.end)).filter_by(site=site_key)
    live_until = sa.select(totals.c.live_until).filter_by(site=site_key)
    key_end, live_time = connection.scalar(last_key_end), connection.scalar(live_until)
    if key_end is None and live_time is None:
        return
    # No reading outlives the retention period, so earlier days need no schedule.
    oldest_time = get_key_day_bounds(now - (MAX_RETENTION_DAYS + 1) * DAY_S, schedule)[0]
    schedules = [former for former in schedule.former_schedules if former.end > oldest_time]
    start = schedules[-1].end if schedules else oldest_time
    if live_time is None:
        start = max(start, get_key_day_bounds(now, schedule)[0])
    end = key_end or get_key_day_bounds(min(live_time or now, now), schedule)[1]
    if start < end:
        schedules.append(FormerSchedule(start, end, schedule.timezone, schedule.start_hour))
    connection.execute(sites.update().filter_by(key=site_key).values(former_schedules=schedules))


def renew_later_keys(connection: sa.Connection, site_key: int, now: float) -> None:
    """Delete the keys of later days, which a revoked sniffer may have prefetched."""
    lock_site(connection, site_key)
    # A key that starts within the grace period stays: other sniffers could not refetch it in time.
    deletion = site_keys.delete().where(site_keys.c.start > now + RENEWAL_GRACE_S)
    connection.execute(deletion.filter_by(site=site_key))


class SitePseudonyms:
    """Hashes addresses that reach the server unhashed, with the same keys as an agent."""

    def __init__(self, database: sa.Engine, site: StoredSite) -> None:
        self._database, self._site = database, site
        self._keys: list[DayKey] = []
        self._start = self._end = 0.0
        self._pseudonyms = Pseudonymizer(b"")

    def get_pseudonyms(self, timestamp: float) -> Pseudonymizer:
        now = time.time()
        # A reading with an invalid time is rejected later, so any day's key will do.
        timestamp = timestamp if 0 <= timestamp < now + RENEWAL_GRACE_S else now
        if not self._keys or now >= self._keys[0].end:
            with self._database.begin() as connection:
                self._keys, self._end = ensure_day_keys(connection, self._site, now), 0.0
        if not self._start <= timestamp < self._end:
            keys = self._keys
            day = next((key for key in keys if key.start <= timestamp < key.end), None)
            if day is None:  # That day's key is deleted, and today's would link the two days.
                start, end = get_key_day_bounds(timestamp, self._site.plan.day_schedule)
                day = DayKey(start, min(end, keys[0].start), derive_day_key(keys[0].key, start))
            self._start, self._end, self._pseudonyms = day.start, day.end, Pseudonymizer(day.key)
        return self._pseudonyms
