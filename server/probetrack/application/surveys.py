"""Record, import and load a site's survey."""

import secrets
import time
from typing import Any

import numpy as np
import sqlalchemy as sa

from probetrack.application.enrolment import compute_pseudonym
from probetrack.calibration.scans import compute_group_means
from probetrack.calibration.survey_merging import merge_surveys
from probetrack.calibration.survey_preparation import validate_survey_points
from probetrack.common.errors import InputError, NotFoundError
from probetrack.common.records import ReadingArray
from probetrack.connections import Backend
from probetrack.radio.model import Spot
from probetrack.radio.survey import Survey
from probetrack.site.plan import Site
from probetrack.store import surveys
from probetrack.store.enrolled import find_enrolled_address
from probetrack.store.sites import StoredSite, lock_site
from probetrack.stream.enrolled import READING_TTL_S, read_enrolled_readings
from probetrack.track.validation import MAX_RSSI_DBM, MIN_RSSI_DBM

MAX_ENTRIES = 5_000
MAX_READINGS = 2_000_000


def load_survey(connection: sa.Connection, site: StoredSite) -> Survey | None:
    """Return the readings of all entries that apply to the current plan, or None if no entries."""
    recorded = surveys.load_recorded_surveys(connection, site)
    return merge_surveys(site.plan, recorded) if recorded else None


def record_survey_point(
    backend: Backend, site: StoredSite, device_name: str, point: Spot, start: float, end: float
) -> dict[str, Any]:
    """Store an enrolled device's readings in [start, end) as measured at `point`."""
    if point.floor not in site.plan.floor_ids:
        raise InputError(f"floor: there is no floor {point.floor!r}")
    validate_survey_points(site.plan, np.array([point.x]), np.array([point.y]))
    readings = load_enrolled_readings(backend, site, device_name, start, end)
    if not len(readings):
        raise InputError(
            f"no sniffer heard {device_name!r} in that time (readings are kept for"
            f" {READING_TTL_S // 60} minutes); open its Wi-Fi settings so that it scans,"
            " and stand longer"
        )
    with backend.database.begin() as connection:
        # The points of one device need one number, because they share a gain. That number can
        # no longer be linked to the name once the day's key is destroyed.
        identifier = f"surveyor {device_name}".encode()
        readings["device"] = compute_pseudonym(connection, site, identifier, time.time())
    coordinates = point.x, point.y, site.plan.floor_ids.index(point.floor)
    survey = Survey(readings, *(np.full(len(readings), value) for value in coordinates))
    summary = {"kind": "point", "floor": point.floor, "x": point.x, "y": point.y}
    return _add_entry(backend, site, survey, summary)


def import_survey(backend: Backend, site: StoredSite, survey: Survey) -> dict[str, Any]:
    """Store the survey of a file as one entry, with random numbers in place of its devices."""
    if not len(survey.readings):
        raise InputError("the file: the survey has no usable readings")
    validate_survey_points(site.plan, survey.x_m, survey.y_m)
    _, device_index = np.unique(survey.readings["device"], return_inverse=True)
    survey.readings["device"] = device_index + secrets.randbits(62)
    return _add_entry(backend, site, survey, {"kind": "file"})


def load_enrolled_readings(
    backend: Backend, site: StoredSite, device_name: str, start: float, end: float
) -> ReadingArray:
    """Return an enrolled device's buffered readings in [start, end) that have a valid RSSI."""
    with backend.database.connect() as connection:
        if find_enrolled_address(connection, site.key, device_name) is None:
            raise NotFoundError(f"no device is enrolled as {device_name!r}")
    readings = read_enrolled_readings(backend.redis, site, device_name, start, end)
    return readings.compress((readings["rssi"] > MIN_RSSI_DBM) & (readings["rssi"] < MAX_RSSI_DBM))


def summarize_signals(plan: Site, readings: ReadingArray) -> list[dict[str, Any]]:
    """Return each sniffer's id, mean RSSI and reading count, strongest first."""
    sniffers, group, counts = np.unique(
        readings["sniffer"], return_inverse=True, return_counts=True
    )
    means_dbm = compute_group_means(group, readings["rssi"]).round(1)
    return [
        {
            "sniffer": plan.sniffers[sniffers[index]].id,
            "rssi": float(means_dbm[index]),
            "readings": int(counts[index]),
        }
        for index in np.argsort(-means_dbm, kind="stable")
    ]


def _add_entry(
    backend: Backend, site: StoredSite, survey: Survey, summary: dict[str, Any]
) -> dict[str, Any]:
    signals = summarize_signals(site.plan, survey.readings)
    with backend.database.begin() as connection:
        lock_site(connection, site.key)
        entry_count, reading_count = surveys.count_entries_and_readings(connection, site.key)
        if entry_count >= MAX_ENTRIES or reading_count + len(survey.readings) > MAX_READINGS:
            raise InputError(
                f"a site's survey can hold {MAX_ENTRIES:,} entries and {MAX_READINGS:,} readings;"
                " delete some first"
            )
        return surveys.add_entry(connection, site, survey, summary | {"heard": signals})
