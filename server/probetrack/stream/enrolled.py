"""The last few minutes of enrolled devices' readings, whether or not they gave a position.

A survey needs them: before calibration a sniffer may have no position, and a position may be wrong.
"""

import numpy as np

from probetrack.common.identifiers import encode_device_name
from probetrack.common.records import READING, ReadingArray
from probetrack.connections import Redis
from probetrack.store.sites import StoredSite
from probetrack.stream.keys import get_enrolled_key

READING_TTL_S = 600


def save_enrolled_readings(
    redis: Redis, site: StoredSite, readings: ReadingArray, now: float
) -> None:
    """Append to each device's stream, and trim it to the last READING_TTL_S."""
    readings = readings.copy()
    readings["sniffer"] = site.to_registry_indexes(readings["sniffer"])
    oldest_ms = int((now - READING_TTL_S) * 1000)
    pipeline = redis.pipeline(transaction=False)
    for device in np.unique(readings["device"]).tolist():
        key, device_readings = (
            get_enrolled_key(site.id, device),
            readings[readings["device"] == device],
        )
        pipeline.xadd(
            key, {"readings": device_readings.tobytes()}, minid=oldest_ms, approximate=False
        )
        pipeline.expire(key, READING_TTL_S)
    pipeline.execute()


def delete_enrolled_readings(redis: Redis, site_id: str, devices: list[int]) -> None:
    if devices:
        redis.delete(*(get_enrolled_key(site_id, device) for device in devices))


def read_enrolled_readings(
    redis: Redis, site: StoredSite, name: str, start: float, end: float
) -> ReadingArray:
    """Return an enrolled device's readings in [start, end), if they are under READING_TTL_S old."""
    entries = redis.xrange(get_enrolled_key(site.id, encode_device_name(name)))
    readings = np.frombuffer(
        bytearray().join(fields[b"readings"] for _, fields in entries), READING
    )
    readings["sniffer"] = site.to_plan_indexes(readings["sniffer"])
    is_selected = (
        (readings["time"] >= start) & (readings["time"] < end) & (readings["sniffer"] >= 0)
    )
    return readings.compress(is_selected)
