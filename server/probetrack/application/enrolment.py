"""Enrol, exclude and unenrol MAC addresses, with the erasure that each change requires."""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from probetrack.analytics.categories import DeviceCategories
from probetrack.common.errors import ConflictError, InputError, NotFoundError
from probetrack.common.identifiers import encode_device_name
from probetrack.connections import Backend
from probetrack.files.enrolments import MAX_ENROLMENTS
from probetrack.store import audit, enrolled
from probetrack.store.enrolled import Enrolment
from probetrack.store.keys import ensure_day_keys
from probetrack.store.sites import StoredSite
from probetrack.store.tokens import Token
from probetrack.stream.enrolled import delete_enrolled_readings
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer


def submit_enrolments(
    backend: Backend, site: StoredSite, admin: Token, enrolments: Sequence[Enrolment]
) -> None:
    """Enrol or exclude all addresses or none for `admin`: audit it, and erase from Redis too."""
    with backend.database.begin() as connection:
        enrol_addresses(connection, site, enrolments, time.time())
        for enrolment in enrolments:
            action = "exclude" if enrolment.name is None else "enrol"
            audit.record_action(connection, site.key, admin, action, enrolment.name)
        erased_devices = enrolled.list_pending_erasures(connection, site.key)
    delete_enrolled_readings(backend.redis, site.id, erased_devices)


def withdraw_enrolment(backend: Backend, site: StoredSite, admin: Token, address: bytes) -> None:
    """Unenrol an address for `admin`: audit it, and erase from Redis as well."""
    with backend.database.begin() as connection:
        unenrol_address(connection, site.key, address)
        audit.record_action(connection, site.key, admin, "unenrol")
        erased_devices = enrolled.list_pending_erasures(connection, site.key)
    delete_enrolled_readings(backend.redis, site.id, erased_devices)


def enrol_addresses(
    connection: sa.Connection, site: StoredSite, enrolments: Sequence[Enrolment], now: float
) -> None:
    """Name each address, or exclude it and erase the rows of its name and of today's pseudonym."""
    enrolled.increment_enrolment_revision(connection, site.key)
    name_by_address = {e.address: e.name for e in enrolled.list_enrolments(connection, site.key)}
    names = set(name_by_address.values())
    for enrolment in enrolments:
        address, name, _ = enrolment
        previous_name = name_by_address.get(address)
        name_by_address[address] = name
        if len(name_by_address) > MAX_ENROLMENTS:
            raise InputError(f"a site can enrol or exclude {MAX_ENROLMENTS:,} addresses")
        if name is not None and name != previous_name:
            if name in names:
                raise ConflictError(f"name: another address is already called {name!r}")
            if previous_name is not None:
                # Its history is stored under the name, where a later exclusion must find it.
                raise ConflictError(
                    f"the address is enrolled as {previous_name!r}; remove it first"
                )
        names.add(name)
        enrolled.save_enrolment(connection, site.key, enrolment)
        if name is None:
            devices = [compute_pseudonym(connection, site, address, now)]
            if previous_name is not None:
                devices.append(encode_device_name(previous_name))
            enrolled.start_erasure(connection, site.key, devices)


def enrol_address(
    connection: sa.Connection, site: StoredSite, enrolment: Enrolment, now: float
) -> None:
    enrol_addresses(connection, site, [enrolment], now)


def unenrol_address(connection: sa.Connection, site_key: int, address: bytes) -> None:
    """Remove an enrolment or exclusion, and erase the rows that are stored under its name."""
    enrolled.increment_enrolment_revision(connection, site_key)
    deleted = enrolled.delete_enrolment(connection, site_key, address)
    if deleted is None:
        raise NotFoundError("that address is neither enrolled nor excluded")
    if deleted.name is not None:
        enrolled.start_erasure(connection, site_key, [encode_device_name(deleted.name)])


def load_device_categories(
    connection: sa.Connection, site: StoredSite, now: float
) -> DeviceCategories:
    """Return the category of each enrolled name, and of its address's pseudonym at `now`.

    Today's readings from before the enrolment have the pseudonym.
    """
    named = [(e, e.name) for e in enrolled.list_enrolments(connection, site.key) if e.name]
    if not named:
        return {}
    pseudonymizer = Pseudonymizer(ensure_day_keys(connection, site, now)[0].key)
    return {
        device: enrolment.category
        for enrolment, name in named
        for device in (encode_device_name(name), pseudonymizer.hash_address(enrolment.address))
    }


def resolve_device_numbers(
    connection: sa.Connection, site: StoredSite, name: str, now: float
) -> list[int]:
    """Return the device number of `name` and, if it is enrolled, its address's pseudonym.

    Today's rows from before the enrolment are stored under the pseudonym.
    """
    address = enrolled.find_enrolled_address(connection, site.key, name)
    if address is None:
        return [encode_device_name(name)]
    return [encode_device_name(name), compute_pseudonym(connection, site, address, now)]


def compute_pseudonym(
    connection: sa.Connection, site: StoredSite, identifier: bytes, now: float
) -> int:
    """Return the device number of `identifier` under the site's key for the day of `now`."""
    return Pseudonymizer(ensure_day_keys(connection, site, now)[0].key).hash_address(identifier)
