"""A constant load that records every burst it sends, and retries as the sniffer agent does."""

import io
import threading
import time

import httpx
import numpy as np
import polars as pl

from probetrack.connections import TRANSIENT_ERRORS
from probetrack.store.rollups import totals
from probetrack.store.sites import load_site
from tests.support.batch_feeder import BatchFeeder
from tests.support.rooms import ROOM, make_room_burst
from tests.support.servers import wait_until

BURSTS_PER_BATCH = 20
STABLE_DEVICE_COUNT = 100


class LoadGenerator(threading.Thread):
    """Creates a site and sends bursts to it: half from stable addresses, half from new ones."""

    def __init__(self, server, site_id, seed):
        super().__init__(daemon=True)
        server.add_site(site_id, ROOM)
        self.site_id = site_id
        self.sent_bursts = []  # (timestamp, device id)
        self.retry_count = 0
        self._server = server
        self._rng = np.random.default_rng(seed)
        self._stop_requested = threading.Event()
        self._feeder = BatchFeeder(server.backend, site_id, ROOM)
        # Simulated time starts at noon UTC yesterday: in the past, and far from a key rotation.
        self._timestamp = time.time() // 86_400 * 86_400 - 12 * 3600
        self.start()

    def run(self):
        while not self._stop_requested.wait(0.05):
            self._timestamp += 0.5
            half_count = BURSTS_PER_BATCH // 2
            stable_devices = self._rng.choice(STABLE_DEVICE_COUNT, half_count, replace=False)
            devices = [*stable_devices, *self._rng.integers(1_000, 2**62, half_count)]
            positions_m = self._rng.uniform((3, 3), (17, 12), (len(devices), 2))
            readings = np.concatenate(
                [
                    make_room_burst(self._timestamp, device, *position_m)
                    for device, position_m in zip(devices, positions_m, strict=True)
                ]
            )
            # This watermark does not close these bursts, so some are open at every fault.
            self._append_with_retry(self._feeder.pack_batches(readings, self._timestamp + 0.1))
            self.sent_bursts += [(self._timestamp, f"{device:016x}") for device in devices]
        # An empty batch two hours later closes every burst and visit.
        self._append_with_retry(self._feeder.pack_batches(readings[:0], self._timestamp + 7_200))

    def _append_with_retry(self, batches):
        while True:
            try:
                return self._feeder.append_batches(batches)
            except TRANSIENT_ERRORS:
                self.retry_count += 1
                time.sleep(0.1)

    def _get_status(self):
        try:
            return self._server.api.get(f"/sites/{self.site_id}/status").raise_for_status().json()
        except httpx.HTTPError:
            return {"watermark": None}

    def wait_for_progress(self):
        """Wait until a burst sent after this call is stored."""
        target_watermark = self._timestamp + 1
        wait_until(lambda: (self._get_status()["watermark"] or 0) > target_watermark)

    def stop_and_verify(self):
        """Stop sending, and assert that each burst became one position or one passer-by count."""
        self._stop_requested.set()
        self.join()
        self.wait_for_progress()
        export = self._server.api.get(f"/sites/{self.site_id}/positions?format=csv").content
        positions = pl.read_csv(io.BytesIO(export), schema_overrides={"device": pl.String})
        status = self._get_status()
        stored_bursts = positions.select("time", "device").rows()
        assert len(set(stored_bursts)) == len(stored_bursts) == status["positions"]
        assert set(stored_bursts) <= set(self.sent_bursts)
        assert len(stored_bursts) + status["passers_by"] == len(self.sent_bursts)
        with self._server.backend.database.connect() as connection:
            site_key = load_site(connection, self.site_id).key
            site_totals = connection.execute(totals.select().where(totals.c.site == site_key)).one()
        assert site_totals.positions == len(stored_bursts)
        assert site_totals.passer_by_bursts == status["passers_by"]
        assert status["passers_by"] < len(stored_bursts) / 10
        assert set(status["dropped"]) <= {"resent_batch"}
        # If a restart had lost the tracker state, a stable device would have a second visit.
        assert positions["visit"].n_unique() == positions["device"].n_unique()
