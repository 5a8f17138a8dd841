"""Streams of sniffers that are not in the plan have a bounded length."""

from probetrack.store.sites import save_site
from probetrack.worker.jobs import orphan_streams
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.rooms import ROOM


def test_streams_of_unknown_sniffers_are_trimmed(backend, site_id, monkeypatch):
    with backend.database.begin() as connection:
        site = save_site(connection, site_id, ROOM)
    monkeypatch.setattr(orphan_streams, "MAX_ENTRIES", 2)
    keys = [format_stream_key(site_id, name) for name in ("s0", "busy", "gone")]
    # "1-*" gives an entry id from 1970, and "*" one from the current time.
    for key, entry_id in zip(keys, ("1-*", "*", "1-*"), strict=True):
        for _ in range(5):
            backend.redis.xadd(key, {"a": "b"}, id=entry_id)

    orphan_streams.trim_orphan_streams(backend, site)

    assert [backend.redis.xlen(key) for key in keys] == [5, 2, 0]
