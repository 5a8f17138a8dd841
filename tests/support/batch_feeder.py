"""Write batches to a site's streams, as its sniffers would."""

import secrets
import time

from probetrack.store.keys import ensure_day_keys
from probetrack.store.sites import load_site
from probetrack.stream.batches import pack_records
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, format_stream_key, pack_batch
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer


class BatchFeeder:
    def __init__(self, backend, site_id, site):
        self.backend, self.site_id, self.site = backend, site_id, site
        self._boot_id = secrets.randbits(60)
        self._sequence = 0

    def pack_batches(self, readings, until):
        """Return each sniffer's next packed batch by stream key, with `until` as its watermark."""
        self._sequence += 1
        batches = {}
        for sniffer_index, sniffer_id in enumerate(self.site.sniffer_ids):
            records = pack_records(readings[readings["sniffer"] == sniffer_index])
            batch = Batch(self._boot_id, self._sequence, until, records, {})
            batches[format_stream_key(self.site_id, sniffer_id)] = pack_batch(batch)
        return batches

    def append_batches(self, batches):
        with self.backend.redis.pipeline() as pipeline:
            for key, batch in batches.items():
                pipeline.xadd(key, {BATCH_FIELD: batch})
            pipeline.execute()

    def send_readings(self, readings, until):
        self.append_batches(self.pack_batches(readings, until))

    def compute_pseudonym(self, address):
        with self.backend.database.begin() as connection:
            stored_site = load_site(connection, self.site_id)
            key = ensure_day_keys(connection, stored_site, time.time())[0].key
        return Pseudonymizer(key).hash_address(bytes.fromhex(address.replace(":", "")))
