"""Addresses that an admin has named or excluded: the only addresses that are ever stored."""

from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from probetrack.analytics.categories import Category
from probetrack.store.erasure import erase_devices
from probetrack.store.erasure_log import log_erasure
from probetrack.store.policy import declare_policy
from probetrack.store.schema import define_site_column, metadata
from probetrack.store.sites import sites

enrolled = sa.Table(
    "enrolled",
    metadata,
    define_site_column(),
    sa.Column("address", sa.LargeBinary, primary_key=True),
    sa.Column("name", sa.Text),  # NULL means excluded
    sa.Column("category", sa.Text, nullable=False, server_default="asset"),
    sa.UniqueConstraint("site", "name"),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)

# Devices that the worker must erase again: it may have stored more rows during the first erasure.
pending_erasures = sa.Table(
    "pending_erasures",
    metadata,
    define_site_column(),
    sa.Column("number", sa.BigInteger, primary_key=True),
    info=declare_policy(erase_by=[], retention=[], in_backup=True),
)


class Enrolment(NamedTuple):
    address: bytes
    name: str | None  # None means excluded
    category: Category = Category.ASSET  # unused if excluded


def list_enrolments(connection: sa.Connection, site_key: int) -> list[Enrolment]:
    query = sa.select(*enrolled.c[Enrolment._fields]).filter_by(site=site_key)
    rows = connection.execute(query.order_by(enrolled.c.name, enrolled.c.address))
    return [Enrolment(address, name, Category(category)) for address, name, category in rows]


def list_named_addresses(connection: sa.Connection, site_key: int) -> list[bytes]:
    """Return the enrolled addresses without the excluded ones."""
    return [e.address for e in list_enrolments(connection, site_key) if e.name is not None]


def save_enrolment(connection: sa.Connection, site_key: int, enrolment: Enrolment) -> None:
    statement = insert(enrolled).values(site=site_key, **enrolment._asdict())
    updates = {"name": enrolment.name, "category": enrolment.category}
    connection.execute(statement.on_conflict_do_update(enrolled.primary_key, set_=updates))


def delete_enrolment(connection: sa.Connection, site_key: int, address: bytes) -> Enrolment | None:
    """Return the deleted enrolment, or None if `address` had none."""
    statement = enrolled.delete().filter_by(site=site_key, address=address)
    row = connection.execute(statement.returning(enrolled.c.name)).first()
    return Enrolment(address, row.name) if row else None


def start_erasure(connection: sa.Connection, site_key: int, devices: list[int]) -> None:
    """Erase the rows of `devices`, log that, and queue them for the worker's `finish_erasure`."""
    erase_devices(connection, site_key, devices)
    for device in devices:
        log_erasure(connection, site_key, device)
        statement = insert(pending_erasures).values(site=site_key, number=device)
        connection.execute(statement.on_conflict_do_nothing())


def list_pending_erasures(connection: sa.Connection, site_key: int) -> list[int]:
    return list(connection.scalars(sa.select(pending_erasures.c.number).filter_by(site=site_key)))


def finish_erasure(connection: sa.Connection, site_key: int, devices: list[int]) -> None:
    erase_devices(connection, site_key, devices)
    statement = pending_erasures.delete().where(pending_erasures.c.number.in_(devices))
    connection.execute(statement.filter_by(site=site_key))


def find_enrolled_address(connection: sa.Connection, site_key: int, name: str) -> bytes | None:
    query = sa.select(enrolled.c.address).filter_by(site=site_key, name=name)
    address: bytes | None = connection.scalar(query)
    return address


def increment_enrolment_revision(connection: sa.Connection, site_key: int) -> None:
    """Make the worker reload the site. The row lock also serialises changes of enrolment."""
    connection.execute(
        sites.update().filter_by(key=site_key).values(enrolment=sites.c.enrolment + 1)
    )
