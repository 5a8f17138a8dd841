"""Recent live traffic as readings, the input of self-calibration."""

import numpy as np
import sqlalchemy as sa

from probetrack.common.records import NO_VISIT, ReadingArray, allocate_readings
from probetrack.store.bursts import load_recent_history
from probetrack.store.sites import StoredSite


def load_traffic(
    connection: sa.Connection, site: StoredSite, since: float, max_bursts: int
) -> ReadingArray:
    """Return a READING for each sniffer and recent burst, with the visit as its device."""
    positions, (bursts, measurements), *_ = load_recent_history(connection, site, since, max_bursts)
    burst_index = np.repeat(np.arange(len(bursts)), bursts["count"])
    visit = np.where(positions["visit"] == NO_VISIT, positions["device"], positions["visit"])
    readings = allocate_readings(len(measurements))
    readings["time"], readings["device"] = bursts["time"][burst_index], visit[burst_index]
    for field in ("sniffer", "rssi", "frequency"):
        readings[field] = measurements[field]
    return readings
