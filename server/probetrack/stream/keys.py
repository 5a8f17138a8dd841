"""Redis keys. The braces are a hash tag, which keeps a site on one node of a cluster."""

import re

from probetrack.connections import Redis
from probetrack_sniffer.protocol.batch import format_stream_key

_READINGS_KEY = re.compile(r"probetrack:\{([^}]+)\}:readings:(.{1,64})")


def get_readings_key(site_id: str, sniffer_id: str) -> str:
    """The agent writes to this stream, so its protocol defines the key."""
    return format_stream_key(site_id, sniffer_id)


def get_replay_key(site_id: str, run_id: str) -> str:
    return f"probetrack:{{{site_id}}}:replay:{run_id}"


def get_enrolled_key(site_id: str, device: int) -> str:
    return f"probetrack:{{{site_id}}}:enrolled:{device}"


def get_feed_key(site_id: str) -> str:
    return f"probetrack:{{{site_id}}}:live"


def find_sniffer_streams(redis: Redis) -> dict[str, set[str]]:
    """Return the sniffers that have a stream, known to their site or not, by site."""
    sniffers_by_site: dict[str, set[str]] = {}
    for key in redis.scan_iter(match=get_readings_key("*", "*"), count=5_000, _type="stream"):
        name = key.decode(errors="surrogateescape")
        if name.isprintable() and (match := _READINGS_KEY.fullmatch(name)):
            sniffers_by_site.setdefault(match[1], set()).add(match[2])
    return sniffers_by_site


def delete_site_keys(redis: Redis, site_id: str) -> None:
    for key in redis.scan_iter(match=f"probetrack:{{{site_id}}}:*", count=5_000):
        redis.delete(key)
