"""Delete the positions that a zone erasure covers, one batch in each transaction."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import sqlalchemy as sa

from probetrack.analytics.zones.probabilities import ZoneMap, get_zone_map
from probetrack.common.records import POSITION
from probetrack.site.plan import Site
from probetrack.store.events import events, whereabouts
from probetrack.store.positions import positions
from probetrack.store.reading_blocks import reading_blocks
from probetrack.store.refined import late_readings, refined
from probetrack.store.zone_erasures import ZoneErasure, zone_erasures

BATCH_ROW_COUNT = 20_000

type Rows = Sequence[sa.Row[*tuple[Any, ...]]]


class ZoneEraser:
    """Executes one erasure that the worker has started."""

    def __init__(self, connection: sa.Connection, site_key: int, erasure: ZoneErasure) -> None:
        self._site_key, self._erasure = site_key, erasure
        self._is_own_row = (zone_erasures.c.site == site_key) & (zone_erasures.c.id == erasure.id)
        self._plan = Site.model_validate(
            connection.scalar(sa.select(zone_erasures.c.plan).where(self._is_own_row))
        )
        self._zones: ZoneMap = get_zone_map(self._plan)

    def erase_batch(self, connection: sa.Connection) -> bool:
        """Scan the next BATCH_ROW_COUNT positions in time order; return whether more remain."""
        progress = sa.select(zone_erasures.c.scanned_until).where(self._is_own_row)
        start = connection.scalar(progress.with_for_update())
        if start is None or start == math.inf:
            return False
        remaining = (positions.c.site == self._site_key) & (positions.c.time > start)
        times = sa.select(positions.c.time).where(remaining).order_by(positions.c.time)
        last_time = connection.scalar(times.offset(BATCH_ROW_COUNT - 1).limit(1))
        end = math.inf if last_time is None else last_time
        in_batch = remaining & (positions.c.time <= end)

        live_rows = self._find_private_rows(connection, positions, in_batch)
        is_same_row = sa.and_(*(refined.c[n] == positions.c[n] for n in ("site", "visit", "time")))
        refined_rows = self._find_private_rows(connection, refined, in_batch & is_same_row)
        self._delete_rows(connection, refined, [*live_rows, *refined_rows], "visit", "time")
        self._delete_rows(
            connection, events, live_rows, "device", "time", where=events.c.zone.is_not(None)
        )
        count = self._delete_rows(
            connection, positions, live_rows, "visit", "time", "device", where=in_batch
        )
        self._reopen_visits(connection, [row for row in live_rows if row.opens])

        changes = {"scanned_until": end, "position_count": zone_erasures.c.position_count + count}
        if last_time is None:
            self._erase_unpositioned_rows(connection)
            changes |= {"finished": True}
        connection.execute(zone_erasures.update().where(self._is_own_row).values(changes))
        return last_time is not None

    def _find_private_rows(
        self, connection: sa.Connection, table: sa.Table, where: sa.ColumnElement[bool]
    ) -> Rows:
        """Return the rows of `table`, live or refined, that would not be stored under the plan."""
        query = sa.select(
            *positions.c["time", "visit", "device", "opens"],
            *table.c["x", "y", "accuracy", "floor"],
        )
        rows = connection.execute(query.where(where, self._erasure.match_candidates(table))).all()
        if not rows:
            return rows
        position_array, floor_ids = np.zeros(len(rows), POSITION), self._plan.floor_ids
        for name in "time", "device", "x", "y", "accuracy":
            position_array[name] = [getattr(row, name) for row in rows]
        position_array["floor"] = [floor_ids.index(row.floor) for row in rows]
        return list(compress(rows, self._zones.is_possibly_private(position_array)))

    def _delete_rows(
        self,
        connection: sa.Connection,
        table: sa.Table,
        rows: Rows,
        *key_names: str,
        where: sa.ColumnElement[bool] | None = None,
    ) -> int:
        """Delete the rows of `table` that equal one of `rows` in `key_names`; return the count."""
        if not rows:
            return 0
        is_listed = sa.tuple_(*table.c[key_names]).in_(_unnest_rows(rows, *key_names).select())
        deletion = table.delete().where(table.c.site == self._site_key, is_listed)
        return connection.execute(deletion if where is None else deletion.where(where)).rowcount

    def _reopen_visits(self, connection: sa.Connection, deleted_rows: Rows) -> None:
        """Move each deleted `opens` flag to the device's next row in that visit.

        Lookups by device, and so exclusions, find a visit only through such a row.
        """
        if not deleted_rows:
            return
        deleted, later = _unnest_rows(deleted_rows, "visit", "device", "time"), positions.alias()
        next_time = sa.select(sa.func.min(later.c.time)).where(
            later.c.site + 0 == self._site_key,  # Prevents a scan of the site's index.
            later.c.visit == deleted.c.visit,
            later.c.device == deleted.c.device,
            later.c.time > deleted.c.time,
        )
        successors = sa.select(deleted.c.visit, deleted.c.device, next_time.scalar_subquery())
        is_successor = sa.tuple_(*positions.c["visit", "device", "time"]).in_(successors)
        update = positions.update().where(positions.c.site == self._site_key, is_successor)
        connection.execute(update.values(opens=True))

    def _erase_unpositioned_rows(self, connection: sa.Connection) -> None:
        """Delete the private zones' device events, and all readings, which may be theirs."""
        zone_ids = [zone.id for zone in self._plan.zones if zone.private]
        in_zones = events.c.device.is_not(None) & events.c.zone.in_(zone_ids)
        conditions = {events: in_zones, late_readings: sa.true(), reading_blocks: sa.true()}
        for table, condition in conditions.items():
            is_earlier = table.c.stored < self._erasure.stored_before
            connection.execute(
                table.delete().where(table.c.site == self._site_key, is_earlier, condition)
            )
        for zone_id in zone_ids:
            update = whereabouts.update().filter_by(site=self._site_key)
            remaining_zones = sa.func.array_remove(whereabouts.c.zones, zone_id)
            connection.execute(
                update.where(whereabouts.c.zones.contains([zone_id])).values(zones=remaining_zones)
            )


def _unnest_rows(rows: Rows, *names: str) -> sa.TableValuedAlias:
    """Return the columns `names` of position rows as a table, with one parameter for each."""
    arrays = (
        sa.literal([getattr(row, name) for row in rows], sa.ARRAY(positions.c[name].type))
        for name in names
    )
    return sa.func.unnest(*arrays).table_valued(*names).render_derived()
