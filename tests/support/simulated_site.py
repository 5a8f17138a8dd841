"""A live reading source over in-memory streams."""

import json
from collections import Counter, defaultdict

import numpy as np

from probetrack.application.sniffer_health import SiteBaseline, diagnose_sniffer
from probetrack.store.keys import SitePseudonyms
from probetrack.stream.entries import Entry
from probetrack.track.validation import ReadingStatus, validate_readings
from probetrack.worker.live_source import LiveReadingSource
from probetrack_sniffer.protocol.batch import (
    BATCH_FIELD,
    RECORD,
    Batch,
    format_stream_key,
    pack_batch,
)
from tests.support.rooms import ROOM, START_TIME_S

SNIFFER_IDS = ROOM.sniffer_ids
POLL_INTERVAL_S = 0.05


class SimulatedSite:
    """A live source with in-memory streams. Times are seconds from START_TIME_S."""

    def __init__(self, site, database=None):
        self.site, self._database = site, database
        self.source = self.create_source()
        self.unread_entries, self.sequence_numbers = defaultdict(list), Counter()
        self.now, self.watermark, self.offline_sniffers, self.status_counts = (
            0.0,
            -START_TIME_S,
            [],
            Counter(),
        )

    def create_source(self):
        return LiveReadingSource(
            self.site, {}, SitePseudonyms(self._database, self.site).get_pseudonyms
        )

    def add_entry(self, name, arrival, fields):
        entry = Entry(f"{round((START_TIME_S + arrival) * 1000)}-0", fields)
        self.unread_entries[format_stream_key(self.site.id, name)].append(entry)

    def send_batch(self, name, arrival, until, times=(), rssi=-50, **status):
        self.sequence_numbers[name] += 1
        records = b"".join(
            RECORD.pack(START_TIME_S + timestamp, 1, 0, rssi, 0, 0, False) for timestamp in times
        )
        batch = Batch(1, self.sequence_numbers[name], START_TIME_S + until, records, status)
        self.add_entry(name, arrival, {BATCH_FIELD: pack_batch(batch)})

    def send_plain_entry(self, name, arrival, timestamp, device="cart"):
        fields = {"time": START_TIME_S + timestamp, "device": device, "rssi": -50}
        self.add_entry(
            name, arrival, {key.encode(): str(value).encode() for key, value in fields.items()}
        )

    def simulate_agent(self, name, start, end, outage=(0, 0), speed=1e9, clock_lag_s=0, **status):
        """Send a batch of one reading every 0.2 s. After `outage`, send the spool at `speed`."""
        for created_at in np.arange(start, end, 0.2) + SNIFFER_IDS.index(name) * 0.03:
            arrival = (
                max(created_at, outage[1] + (created_at - outage[0]) / speed)
                if created_at >= outage[0]
                else created_at
            )
            self.send_batch(
                name,
                arrival + 0.01,
                created_at - clock_lag_s,
                [created_at - clock_lag_s - 0.19],
                **status,
            )

    def poll_streams(self, limit=1_000):
        entries = {}
        for key, stream in self.unread_entries.items():
            if arrived := [
                entry for entry in stream[:limit] if entry.arrival <= START_TIME_S + self.now
            ]:
                entries[key], self.unread_entries[key] = arrived, stream[len(arrived) :]
        readings = self.source.decode_entries(entries)
        backlogged_keys = {key for key, stream in entries.items() if len(stream) == limit}
        watermark, self.offline_sniffers = self.source.compute_watermark(
            START_TIME_S + self.now, backlogged_keys
        )
        statuses = validate_readings(
            readings, np.ones(len(SNIFFER_IDS), np.bool_), START_TIME_S + self.watermark, np.inf
        )
        self.source.count_readings(readings, statuses)
        self.status_counts.update(ReadingStatus(status).name for status in statuses)
        assert START_TIME_S + self.watermark - 1e-6 <= watermark <= START_TIME_S + self.now
        self.watermark = watermark - START_TIME_S

    def run_until(self, end, limit=50):
        """Step until `end`, and return the maximum lag of the watermark."""
        max_lag_s = 0
        while self.now < end:
            self.now += POLL_INTERVAL_S
            self.poll_streams(limit)
            max_lag_s = max(max_lag_s, self.now - self.watermark)
        return max_lag_s

    def restart_source(self):
        state = json.loads(json.dumps(self.source.state, allow_nan=False))
        self.source = self.create_source()
        self.source.state = state

    def get_diagnosis(self, name):
        sniffers = self.source.state["sniffers"]
        baseline = SiteBaseline.from_states(
            ROOM, sniffers, START_TIME_S + self.now, START_TIME_S + self.watermark
        )
        return diagnose_sniffer(sniffers.get(name), baseline, has_joined=name in sniffers)
