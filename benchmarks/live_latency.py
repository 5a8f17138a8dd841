"""Latency from a burst's last frame to 100 websocket clients, through Redis and the worker."""

import asyncio
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from websockets.asyncio.client import connect

from benchmarks import report
from probetrack.common.records import allocate_readings
from probetrack.site.plan import Sniffer
from probetrack.stream.batches import pack_records
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, format_stream_key, pack_batch
from tests.support.rooms import ROOM
from tests.support.servers import start_server, wait_until

CLIENT_COUNT, DEVICE_COUNT, BATCH_INTERVAL_S = 100, 10_000, 0.1
WARM_UP_S, MEASURED_S, DRAIN_S = 5, 20, 3
SNIFFER_POSITIONS_M = np.array([(x, y) for x in (1, 7, 13, 19) for y in (1, 7.5, 14)])
SITE = ROOM.model_copy(
    update={
        "sniffers": [
            Sniffer(id=f"s{index}", x=x, y=y) for index, (x, y) in enumerate(SNIFFER_POSITIONS_M)
        ]
    }
)
BURSTS_PER_BATCH = 417  # All twelve sniffers receive each: 50,040 readings per second.
INITIAL_BATCH_COUNT = 30  # Enough to give every device a track.


def send_batches(redis, site_id, batch_count, first_sequence):
    """Emulate the agents in real time: append one batch per sniffer every BATCH_INTERVAL_S."""
    rng, start = np.random.default_rng(1), time.time()
    offsets_m = rng.uniform((0, 0), (20, 15), (DEVICE_COUNT, 1, 2)) - SNIFFER_POSITIONS_M
    mean_rssi_dbm = -40 - 25 * np.log10(np.hypot(np.linalg.norm(offsets_m, axis=2), 1.3))
    readings = allocate_readings(BURSTS_PER_BATCH)
    for index in range(batch_count):
        watermark, sequence = start + (index + 1) * BATCH_INTERVAL_S, first_sequence + index
        time.sleep(max(watermark - time.time(), 0))
        device_indexes = (sequence * BURSTS_PER_BATCH + np.arange(BURSTS_PER_BATCH)) % DEVICE_COUNT
        readings["device"] = device_indexes + 1
        readings["time"] = np.linspace(
            watermark - BATCH_INTERVAL_S, watermark, BURSTS_PER_BATCH, endpoint=False
        )
        with redis.pipeline(transaction=False) as pipe:
            for sniffer_index, sniffer_id in enumerate(SITE.sniffer_ids):
                noise_db = rng.normal(0, 3, len(device_indexes))
                readings["rssi"] = mean_rssi_dbm[device_indexes, sniffer_index] + noise_db
                batch = Batch(1, sequence, watermark, pack_records(readings), {})
                pipe.xadd(format_stream_key(site_id, sniffer_id), {BATCH_FIELD: pack_batch(batch)})
            pipe.execute()


async def receive_messages(url, token, clients_ready, stop_requested):
    """Return each client's (arrival time, message index) pairs, and the distinct messages."""
    index_by_message = {}

    async def record_arrivals(socket, client_arrivals):
        while True:
            data = await socket.recv(decode=False)
            arrival_time = time.time()
            message_index = index_by_message.setdefault(data, len(index_by_message))
            client_arrivals.append((arrival_time, message_index))

    options = {"additional_headers": {"Authorization": f"Bearer {token}"}, "max_size": None}
    sockets = [await connect(url, **options) for _ in range(CLIENT_COUNT)]
    arrivals = [[] for _ in sockets]
    tasks = [
        asyncio.create_task(record_arrivals(socket, client_arrivals))
        for socket, client_arrivals in zip(sockets, arrivals, strict=True)
    ]
    clients_ready.set()
    await asyncio.to_thread(stop_requested.wait)
    for task in tasks:
        task.cancel()
    return arrivals, list(index_by_message)


def run_clients(url, token, clients_ready, stop_requested, results):
    results.put(asyncio.run(receive_messages(url, token, clients_ready, stop_requested)))


def parse_position_times(message, start, end):
    """Return the timestamps of the positions in `message` that are in [start, end)."""
    positions = pl.DataFrame(json.loads(message)["positions"])
    times = positions["time"].to_numpy() if len(positions) else np.empty(0)
    return times[(times >= start) & (times < end)]


def measure_latency(server, message_format):
    site_id, redis = f"latency-{message_format}", server.backend.redis
    server.add_site(site_id, SITE)
    send_batches(redis, site_id, INITIAL_BATCH_COUNT, first_sequence=1)
    wait_until(lambda: len(server.list_items(f"/sites/{site_id}/devices")) == DEVICE_COUNT)

    spawn_context = multiprocessing.get_context("spawn")
    clients_ready, stop_requested = spawn_context.Event(), spawn_context.Event()
    results = spawn_context.Queue()
    url = f"{server.url.replace('http', 'ws')}/api/v1/sites/{site_id}/live?format={message_format}"
    spawn_context.Process(
        target=run_clients, args=(url, server.token, clients_ready, stop_requested, results)
    ).start()
    assert clients_ready.wait(120), f"{CLIENT_COUNT} websocket clients did not connect within 120 s"
    start = time.time() + WARM_UP_S
    batch_count = round((WARM_UP_S + MEASURED_S + DRAIN_S) / BATCH_INTERVAL_S)
    send_batches(redis, site_id, batch_count, first_sequence=INITIAL_BATCH_COUNT + 1)
    stop_requested.set()
    arrivals, messages = results.get()
    server.api.delete(f"/sites/{site_id}")

    # A lagging client gets a snapshot instead. The positions it missed lower the received fraction.
    position_times = [parse_position_times(data, start, start + MEASURED_S) for data in messages]
    latencies_s = np.concatenate(
        [
            arrival_time - position_times[message_index]
            for client_arrivals in arrivals
            for arrival_time, message_index in client_arrivals
        ]
    )
    expected_count = CLIENT_COUNT * BURSTS_PER_BATCH * MEASURED_S / BATCH_INTERVAL_S
    quantiles = (f"{latency_s:.2f} s" for latency_s in np.percentile(latencies_s, [50, 99, 100]))
    return message_format, f"{len(latencies_s) / expected_count:.1%}", *quantiles


def main():
    with tempfile.TemporaryDirectory() as directory, start_server(Path(directory)) as server:
        rows = [measure_latency(server, message_format) for message_format in ("json", "compact")]
    bursts_per_s = round(BURSTS_PER_BATCH / BATCH_INTERVAL_S)
    report.publish_section(
        "live_latency",
        "Live latency",
        f"{bursts_per_s * len(SNIFFER_POSITIONS_M):,} synthetic readings per second"
        f" ({bursts_per_s:,} bursts from {DEVICE_COUNT:,} devices) pass through Redis, the worker,"
        f" Postgres and the API to {CLIENT_COUNT} websocket clients for {MEASURED_S} s, all on one"
        " machine. Latency is measured from a burst's last frame to the arrival of its position"
        " at a client, so it includes the sniffer's batching and the 0.25 s gap that ends a"
        " burst.",
        report.format_table(
            ["Format", "Positions received", "Median", "99th percentile", "Maximum"], rows
        ),
    )


if __name__ == "__main__":
    main()
