"""What each table declares about its rows: erasure, retention, and inclusion in backups.

A table is defined with `info=declare_policy(...)`. `store.erasure` and `runtime.backup` apply it.
"""

from datetime import timedelta
from typing import Literal, NamedTuple

import sqlalchemy as sa

type ErasureColumn = Literal["device", "visit", "devices"]


class RetentionRule(NamedTuple):
    """Delete a row once the time in `time_column` is older than `max_age`.

    "profile" is the retention period of the site's privacy profile. With `if_not_null`, the rule
    applies only to the rows that have a value in that column.

    A `max_age` of zero makes `time_column` an expiry time. Such rows are in use until then, so they
    are never deleted early, and they are deleted for every site at once.
    """

    time_column: str
    max_age: timedelta | Literal["profile"]
    if_not_null: str | None = None


class TablePolicy(NamedTuple):
    erase_by: tuple[ErasureColumn, ...]
    retention: tuple[RetentionRule, ...]
    in_backup: bool


PROFILE_RETENTION = RetentionRule("stored", "profile")


def declare_policy(
    *, erase_by: list[ErasureColumn], retention: list[RetentionRule], in_backup: bool
) -> dict[str, TablePolicy]:
    """Return the `info` argument of a table.

    erase_by: erasing a device deletes the rows that hold it, or one of its visits, in any of
        these columns. A row with `devices` is an archive block, and is rewritten without the
        device. It is empty for a table that identifies no device.
    retention: the rules that the retention job enforces. If it is empty, rows stay until the
        table's own module deletes them or their site is deleted.
    in_backup: False for hashing keys, and for state that is valid only with the current Redis data.
    """
    return {"policy": TablePolicy(tuple(erase_by), tuple(retention), in_backup)}


def get_policy(table: sa.Table) -> TablePolicy:
    policy: TablePolicy = table.info["policy"]
    return policy
