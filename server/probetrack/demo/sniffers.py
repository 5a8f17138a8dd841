"""The demo's sniffers: the agent's code batches simulated frames into Redis in real time."""

import secrets
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

import numpy as np

from probetrack.common.records import ReadingArray
from probetrack.connections import TRANSIENT_ERRORS, Redis
from probetrack.demo.museum import SITE_ID, build_live_scenario
from probetrack.simulate.frames import generate_frames
from probetrack.simulate.simulation import Simulation
from probetrack.site.days import get_key_day_bounds
from probetrack.site.plan import Site
from probetrack_sniffer.batcher import BATCH_INTERVAL_S, Batcher
from probetrack_sniffer.protocol.batch import BATCH_FIELD, format_stream_key
from probetrack_sniffer.protocol.keys import make_daily_key_lookup
from probetrack_sniffer.protocol.pseudonyms import KEY_BYTES

# While Redis is unavailable, batches of this duration are buffered.
SPOOL_S = 120.0
# After a longer pause, as when a laptop has slept, a new scenario starts at the current time.
MAX_LAG_S = 60.0
# Short, so that simulating the next stretch does not delay a batch.
STRETCH_S = 10.0


class SimulatedSniffers:
    def __init__(self, redis: Redis, site: Site, demo_start_time: float) -> None:
        self._redis, self._site, self._demo_start_time = redis, site, demo_start_time
        keys = make_daily_key_lookup(
            secrets.token_bytes(KEY_BYTES),
            get_key_day_bounds(demo_start_time, site.day_schedule)[0],
        )
        self._batchers = [Batcher(keys) for _ in site.sniffers]
        self._streams = [format_stream_key(SITE_ID, name) for name in site.sniffer_ids]
        self._unsent_batches: deque[list[bytes]] = deque(maxlen=round(SPOOL_S / BATCH_INTERVAL_S))
        self._simulation = Simulation(
            site, build_live_scenario(site, demo_start_time, demo_start_time)
        )

    def run_forever(self) -> NoReturn:
        while True:
            self._stream_scenario(time.time())

    def _stream_scenario(self, sent_until: float) -> None:
        scenario = build_live_scenario(self._site, self._demo_start_time, sent_until)
        for stretch in self._simulation.stretches(scenario, STRETCH_S):
            while sent_until < stretch.end:
                time.sleep(BATCH_INTERVAL_S)
                if abs((now := time.time()) - sent_until) > MAX_LAG_S:
                    return
                end_time = max(sent_until, min(now, stretch.end))
                start_index, end_index = np.searchsorted(
                    stretch.readings["time"], [sent_until, end_time]
                )
                self._send_readings(stretch.readings[start_index:end_index], end_time)
                sent_until = end_time

    def _send_readings(self, readings: ReadingArray, end_time: float) -> None:
        for timestamp, sniffer, frame in generate_frames(readings):
            self._batchers[sniffer].add_frame(timestamp, frame)
        self._unsent_batches.append([batcher.flush_batch(end_time) for batcher in self._batchers])
        # Batches are numbered, so the worker discards one that is sent twice.
        with suppress(*TRANSIENT_ERRORS):
            while self._unsent_batches:
                pipeline = self._redis.pipeline(transaction=False)
                for stream, batch in zip(self._streams, self._unsent_batches[0], strict=True):
                    pipeline.xadd(stream, {BATCH_FIELD: batch})
                pipeline.execute()
                self._unsent_batches.popleft()
