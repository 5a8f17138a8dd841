"""Adapter for Meraki's Scanning API, version 3. It reads only addresses, times and RSSI."""

import math
import secrets
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Annotated

from pydantic import BeforeValidator, ConfigDict
from pydantic.alias_generators import to_camel

from probetrack.common.errors import InputError
from probetrack.common.timestamps import TimestampError, parse_timestamp
from probetrack.connections import Backend
from probetrack.site.strict_model import FailFastModel
from probetrack.sources.ingestion import LenientRssi, SourceReading, append_readings, parse_report
from probetrack.store.keys import SitePseudonyms
from probetrack.store.sites import StoredSite
from probetrack.store.sources import Source
from probetrack.store.tokens import hash_secret
from probetrack.stream.entries import read_redis_time
from probetrack_sniffer.protocol.pseudonyms import parse_address

# Reports arrive about once a minute, and their locations are at least a minute old.
DEFAULT_DELAY_S = 180.0


def _parse_time(value: object) -> float:
    """Return NaN for an invalid time, so that only its readings are skipped and counted."""
    with suppress(TimestampError):
        return parse_timestamp(str(value))
    return math.nan


_LenientTimestamp = Annotated[float, BeforeValidator(_parse_time)]


class _MerakiModel(FailFastModel):
    model_config = ConfigDict(alias_generator=to_camel, coerce_numbers_to_str=True)


class _Envelope(_MerakiModel):
    secret: str
    version: str = ""
    type: str = ""


class _RssiRecord(_MerakiModel):
    ap_mac: str | None = None
    rssi: LenientRssi = math.nan


class _Location(_MerakiModel):
    time: _LenientTimestamp = math.nan
    rssi_records: list[_RssiRecord] | None = None


class _LatestRecord(_MerakiModel):
    time: _LenientTimestamp = math.nan
    nearest_ap_mac: str | None = None
    nearest_ap_rssi: LenientRssi = math.nan


class _Observation(_MerakiModel):
    client_mac: str | None = None
    locations: list[_Location] | None = None
    latest_record: _LatestRecord | None = None

    def iterate_measurements(self) -> Iterator[tuple[float, str | None, float]]:
        """Yield (Unix seconds, access point address, RSSI in dBm)."""
        measured_locations = [
            location for location in self.locations or [] if location.rssi_records
        ]
        for location in measured_locations:
            for record in location.rssi_records or []:
                yield location.time, record.ap_mac, record.rssi
        # The latest record has one access point's RSSI. Added to an (older) location, it would
        # only make the track less accurate.
        if (latest := self.latest_record) and not measured_locations:
            yield latest.time, latest.nearest_ap_mac, latest.nearest_ap_rssi


class _AccessPoint(_MerakiModel):
    mac: str | None = None
    name: str | None = None
    serial: str | None = None


class _ReportData(_MerakiModel):
    observations: list[_Observation] | None = None
    reporting_aps: list[_AccessPoint] | None = None


class _Report(_MerakiModel):
    data: _ReportData


def has_valid_secret(source: Source, body: bytes) -> bool:
    with suppress(InputError):
        supplied_secret = parse_report(_Envelope, body).secret
        return secrets.compare_digest(hash_secret(supplied_secret), source.hash)
    return False


def receive_report(backend: Backend, site: StoredSite, source: Source, body: bytes) -> int:
    """Append the readings of one report to the site's streams, and return their number."""
    envelope = parse_report(_Envelope, body)
    if envelope.version.partition(".")[0] != "3":
        raise InputError("version: choose version 3 of the Scanning API in Meraki's dashboard")
    if envelope.type != "WiFi":  # Bluetooth reports can arrive at the same URL.
        return 0
    data = parse_report(_Report, body).data
    id_by_address = _map_sniffer_ids(site.plan.sniffer_ids, data.reporting_aps or [])

    @cache
    def find_sniffer_id(access_point_mac: str | None) -> str | None:
        address = parse_address(access_point_mac or "")
        return id_by_address.get(address, address.hex(":")) if address else None

    pseudonyms = SitePseudonyms(backend.database, site)
    readings = []
    for observation in data.observations or []:
        if address := parse_address(observation.client_mac or ""):
            # Meraki reports a randomised address only after it associates, when it is stable.
            readings += [
                SourceReading(
                    sniffer_id,
                    time,
                    pseudonyms.get_pseudonyms(time).hash_address(address),
                    rssi,
                    randomized=False,
                )
                for time, access_point_mac, rssi in observation.iterate_measurements()
                if (sniffer_id := find_sniffer_id(access_point_mac))
            ]
    reporting_macs = [access_point.mac for access_point in data.reporting_aps or []]
    reporting_sniffers = filter(None, map(find_sniffer_id, reporting_macs))
    append_readings(
        backend,
        site,
        source,
        readings,
        reporting_sniffers=reporting_sniffers,
        now=read_redis_time(backend.redis),
    )
    return len(readings)


def _map_sniffer_ids(sniffer_ids: list[str], access_points: list[_AccessPoint]) -> dict[bytes, str]:
    """Map addresses to sniffer ids. An id is an access point's name, serial number or address."""
    id_by_address = {}
    known_ids = set(sniffer_ids)
    for access_point in access_points:
        candidate_ids = (access_point.name, access_point.serial)
        name = next((name for name in candidate_ids if name in known_ids), None)
        if name and (address := parse_address(access_point.mac or "")):
            id_by_address[address] = name
    for sniffer_id in sniffer_ids:
        if address := parse_address(sniffer_id):
            id_by_address[address] = sniffer_id
    return id_by_address
