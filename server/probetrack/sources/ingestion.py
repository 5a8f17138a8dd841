"""Shared by all sources: parse a JSON report, and append its readings to the streams."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, ValidationError

from probetrack.common.errors import InputError
from probetrack.common.records import NO_SEQUENCE, NO_SIGNATURE
from probetrack.connections import Backend
from probetrack.store.sites import StoredSite
from probetrack.store.sources import Source
from probetrack.stream.batches import append_batches
from probetrack.stream.keys import get_readings_key
from probetrack_sniffer.protocol.batch import MAX_READINGS, RECORD, Batch, pack_batch

# Sniffers that are not in the plan get a stream, so that an admin can see and add them.
# This limits their number in one report.
MAX_UNKNOWN_SNIFFERS = 100


class SourceReading(NamedTuple):
    sniffer: str
    time: float
    device: int
    rssi: float
    randomized: bool


def _parse_rssi(value: object) -> float:
    """Return NaN for an invalid RSSI, so that only this reading is skipped and counted."""
    try:
        rssi_dbm = float(value) if isinstance(value, str | int | float) else math.nan
    except ValueError, OverflowError:
        return math.nan
    return rssi_dbm if abs(rssi_dbm) < 1_000 else math.nan


LenientRssi = Annotated[float, BeforeValidator(_parse_rssi)]


def parse_report[Report: BaseModel](model: type[Report], body: bytes) -> Report:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        # Nested keys can be device addresses, so the message names only the top-level key.
        first_error = error.errors(include_input=False)[0]
        key_prefix = f"{first_error['loc'][0]}: " if first_error["loc"] else ""
        raise InputError(f"{key_prefix}{first_error['msg']}") from None


def append_readings(
    backend: Backend,
    site: StoredSite,
    source: Source,
    readings: Iterable[SourceReading],
    *,
    reporting_sniffers: Iterable[str],
    now: float,
) -> None:
    """Append each sniffer's readings to its stream, in batches of at most MAX_READINGS.

    Each of `reporting_sniffers` gets a batch even with no readings, to advance its watermark.
    """
    records_by_sniffer = defaultdict[str, list[bytes]](
        list, {name: [] for name in reporting_sniffers}
    )
    unknown_frequency_mhz = 0
    for sniffer_id, time, device, rssi, randomized in readings:
        records_by_sniffer[sniffer_id].append(
            RECORD.pack(
                time, device, NO_SIGNATURE, rssi, unknown_frequency_mhz, NO_SEQUENCE, randomized
            )
        )
    unknown_sniffers = sorted(records_by_sniffer.keys() - set(site.plan.sniffer_ids))
    for sniffer_id in unknown_sniffers[MAX_UNKNOWN_SNIFFERS:]:
        del records_by_sniffer[sniffer_id]
    boot_id = secrets.randbits(63)
    watermark = now - source.delay_s
    status = {"source": source.name, "delay_s": source.delay_s}
    entries = []
    for sniffer_id, records in records_by_sniffer.items():
        # The index of a batch's first record also serves as its sequence number.
        for start in range(0, len(records) or 1, MAX_READINGS):
            payload = b"".join(records[start : start + MAX_READINGS])
            batch = Batch(boot_id, start, watermark, payload, status)
            entries.append((get_readings_key(site.id, sniffer_id), pack_batch(batch)))
    append_batches(backend.redis, entries)
