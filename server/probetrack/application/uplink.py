"""Serve a sniffer its site's pseudonym keys, and accept its batches."""

import time
from typing import NamedTuple

from probetrack.common.errors import InputError
from probetrack.connections import Backend
from probetrack.store.enrolled import list_named_addresses
from probetrack.store.keys import ensure_day_keys
from probetrack.store.sites import StoredSite
from probetrack.stream.batches import append_batches
from probetrack.stream.keys import get_readings_key
from probetrack_sniffer.protocol.batch import DamagedBatchError, split_batches, unpack_batch
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer

MAX_BATCHES = 1_000


class SnifferKey(NamedTuple):
    start: float
    end: float
    key: str  # hexadecimal
    enrolled: list[str]  # the enrolled addresses' pseudonyms under `key`, in hexadecimal


def list_sniffer_keys(backend: Backend, site: StoredSite) -> list[SnifferKey]:
    with backend.database.begin() as connection:
        daily_keys = ensure_day_keys(connection, site, time.time())
        addresses = list_named_addresses(connection, site.key)
    sniffer_keys = []
    for start, end, key in daily_keys:
        devices = map(Pseudonymizer(key).hash_address, addresses)
        pseudonyms = sorted(f"{device % 2**64:016x}" for device in devices)
        sniffer_keys.append(SnifferKey(start, end, key.hex(), pseudonyms))
    return sniffer_keys


def ingest_batches(backend: Backend, site_id: str, sniffer_id: str, body: bytes) -> None:
    """Append the length-prefixed batches in `body` to the sniffer's stream, if all are valid."""
    batches: list[bytes] = []
    for batch_number, packed in enumerate(split_batches(body), start=1):
        if batch_number > MAX_BATCHES:
            raise InputError(f"a request can hold {MAX_BATCHES:,} batches")
        try:
            unpack_batch(packed)
        except DamagedBatchError as error:
            raise InputError(f"batch {batch_number}: {error}") from None
        batches.append(packed)
    key = get_readings_key(site_id, sniffer_id)
    append_batches(backend.redis, [(key, packed) for packed in batches])
