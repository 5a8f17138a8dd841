"""Trim or delete the streams of sniffers that a site's plan does not list."""

from probetrack.connections import Backend
from probetrack.store.sites import StoredSite, load_site
from probetrack.stream.entries import read_redis_time
from probetrack.stream.keys import get_readings_key
from probetrack.worker.job import Job

MAX_ENTRIES = 1_000
MAX_IDLE_S = 3_600


def trim_orphan_streams(backend: Backend, site: StoredSite) -> None:
    client, prefix = backend.redis, get_readings_key(site.id, "").encode()
    keys = set(client.scan_iter(match=prefix + b"*", count=5_000, _type="stream"))
    with backend.database.connect() as connection:  # Reload: a sniffer may just have been added.
        sniffer_ids = load_site(connection, site.id).plan.sniffer_ids
    for key in keys - {prefix + name.encode() for name in sniffer_ids}:
        newest_ms = int(client.xinfo_stream(key)["last-generated-id"].partition(b"-")[0])
        if read_redis_time(client) - newest_ms / 1000 > MAX_IDLE_S:
            client.delete(key)
        else:
            client.xtrim(key, maxlen=MAX_ENTRIES, approximate=False)
            oldest_ms = int((read_redis_time(client) - MAX_IDLE_S) * 1000)
            client.xtrim(key, minid=oldest_ms, approximate=False)


JOB = Job(60, trim_orphan_streams)
