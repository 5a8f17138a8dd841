"""Adapter for find3's scanner in passive mode: one RSSI per address from a scan of up to 40 s.

Scanners are not synchronised, but a position needs their readings of a device to share a timestamp.
The first scanner to report a device sets that timestamp to the end of its scan, and the others
reuse it if it falls within their own scan. The scanners' own clocks are never used.
"""

import math

from pydantic import BaseModel, Field

from probetrack.connections import Backend
from probetrack.site.strict_model import Name
from probetrack.sources.ingestion import LenientRssi, SourceReading, append_readings, parse_report
from probetrack.store.keys import SitePseudonyms
from probetrack.store.sites import StoredSite
from probetrack.store.sources import Source
from probetrack.stream.entries import read_redis_time
from probetrack_sniffer.protocol.pseudonyms import is_randomized, parse_address

# The default scan duration plus the scanner's pause between scans.
DEFAULT_DELAY_S = 60.0
MAX_DEVICES = 50_000
# Readings must reach the stream before the site's watermark passes their timestamp.
_WATERMARK_MARGIN_S = 2.0

# Returns each device's shared timestamp. KEYS: the scanner's key, then one key per device.
# ARGV: the current time, the exclusive lower bound of a reusable timestamp, the TTL in seconds.
_ALIGN_TIMESTAMPS_SCRIPT = """
local earliest = math.max(tonumber(redis.call('GET', KEYS[1]) or 0), tonumber(ARGV[2]))
redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[3])
local times = {}
for i = 2, #KEYS do
    local time = redis.call('GET', KEYS[i])
    if not time or tonumber(time) <= earliest then
        time = ARGV[1]
        redis.call('SET', KEYS[i], time, 'EX', ARGV[3])
    end
    times[i - 1] = time
end
return times
"""


class _Sensors(BaseModel):
    wifi: dict[str, LenientRssi] = Field(default={}, max_length=MAX_DEVICES)


class _Scan(BaseModel):
    scanner: Name = Field(alias="d")
    sensors: _Sensors = Field(alias="s")


def receive_scan(backend: Backend, site: StoredSite, source: Source, body: bytes) -> int:
    """Append the readings of one scan to the site's streams, and return their number."""
    scan = parse_report(_Scan, body)
    now = read_redis_time(backend.redis)
    pseudonyms = SitePseudonyms(backend.database, site).get_pseudonyms(now)
    # find3 treats scanner names as case-insensitive.
    id_by_lowercase = {name.lower(): name for name in site.plan.sniffer_ids}
    sniffer_id = scan.scanner
    if sniffer_id not in id_by_lowercase.values():
        sniffer_id = id_by_lowercase.get(sniffer_id.lower(), sniffer_id)
    readings = [
        SourceReading(
            sniffer_id, now, pseudonyms.hash_address(address), rssi, is_randomized(address)
        )
        for address_text, rssi in scan.sensors.wifi.items()
        if (address := parse_address(address_text))
    ]
    if sniffer_id in id_by_lowercase.values():
        key_prefix = f"probetrack:{{{site.id}}}"
        keys = [f"{key_prefix}:scanner:{sniffer_id}"]
        keys += [f"{key_prefix}:scanned:{reading.device}" for reading in readings]
        earliest_time = now - source.delay_s + _WATERMARK_MARGIN_S
        ttl_s = math.ceil(source.delay_s)
        shared_times = backend.redis.eval(
            _ALIGN_TIMESTAMPS_SCRIPT, len(keys), *keys, repr(now), repr(earliest_time), ttl_s
        )
        readings = [
            reading._replace(time=float(shared_time))
            for reading, shared_time in zip(readings, shared_times, strict=True)
        ]
    append_readings(backend, site, source, readings, reporting_sniffers=[sniffer_id], now=now)
    return len(readings)
