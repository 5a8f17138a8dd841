"""Benchmarks the agent: parsing against scapy, capture on a tap device, and a Redis outage."""

import gzip
import io
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from scapy.layers.dot11 import RadioTap

from benchmarks import report
from probetrack.config import Settings
from probetrack.connections import connect_redis
from probetrack.runtime.valkey import run_embedded_valkey
from probetrack_sniffer.batcher import Batcher
from probetrack_sniffer.capture.capture_file import CaptureReader
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.agent_processes import AgentProcess, make_standalone_options, read_batches
from tests.support.network_namespaces import TapDevice, create_network_namespace
from tests.support.outage_scenario import run_outage_scenario
from tests.support.servers import wait_until
from tests.support.shared_data import SHARED_DIRECTORY

FRAMES_PER_S, ADDRESS_COUNT = 20_000, 1_000_000
OUTAGE_S = 60


def load_probe_frames(dataset):
    paths = sorted((SHARED_DIRECTORY / dataset).glob("*.pcap.gz"))
    files = (io.BufferedReader(io.BytesIO(gzip.decompress(path.read_bytes()))) for path in paths)
    return [
        frame for file in files for _, _, frame in CaptureReader(file, dataset, print).read_frames()
    ]


def replace_address(frame, index):
    radiotap_length = frame[2]
    offset = radiotap_length + 10
    return frame[:offset] + (0xDA << 40 | index).to_bytes(6) + frame[offset + 6 :]


def measure_frames_per_cpu_s(process_frames, frames):
    start_time = time.process_time()
    process_frames(frames)
    return len(frames) / (time.process_time() - start_time)


def process_with_agent(frames):
    batcher = Batcher(bytes(32))
    for start in range(0, len(frames), 200):
        for frame in frames[start : start + 200]:
            batcher.add_frame(1.0, frame)
        batcher.flush_batch(1.0)
    assert batcher.frame_count == len(frames)
    assert not batcher.skip_counts


def process_with_scapy(frames):
    for frame in frames:
        RadioTap(frame)


def compare_with_scapy():
    rows, phone_frames, lab_frames = (
        [],
        load_probe_frames("phones") * 10,
        load_probe_frames("counts"),
    )
    for name, frames in (
        ("Eleven phones", phone_frames),
        ("A teaching lab", lab_frames),
        (
            "The lab, every frame from a new address",
            list(map(replace_address, lab_frames, range(len(lab_frames)), strict=False)),
        ),
    ):
        sample = frames[:: len(frames) // 500]
        runs = [
            (
                measure_frames_per_cpu_s(process_with_agent, frames),
                measure_frames_per_cpu_s(process_with_scapy, sample),
            )
            for _ in range(3)
        ]
        agent_rate, scapy_rate = np.max(runs, axis=0)
        rows.append(
            (name, f"{agent_rate:,.0f}", f"{scapy_rate:,.0f}", f"{agent_rate / scapy_rate:.0f}")
        )
    return report.format_table(("Probe requests", "Agent", "scapy", "Times as fast"), rows)


def read_memory_mb(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def benchmark_live_capture(directory):
    frames, settings, stream = (
        load_probe_frames("phones"),
        Settings(directory),
        format_stream_key("site", "s0"),
    )
    with (
        run_embedded_valkey(directory),
        closing(connect_redis(settings)) as redis,
        create_network_namespace() as in_namespace,
    ):
        tap, options = (
            in_namespace(TapDevice),
            make_standalone_options(settings, "site", "s0", directory),
        )
        with in_namespace(AgentProcess, directory / "agent", *options) as agent:
            agent.wait_for_log("listening")
            pid, memory_samples_mb, start_time = agent.process.pid, [], time.monotonic()
            for index in range(ADDRESS_COUNT):
                if index % 20 == 0:
                    time.sleep(max(start_time + index / FRAMES_PER_S - time.monotonic(), 0))
                tap.write_frame(replace_address(frames[index % len(frames)], index))
                if (index + 1) % (ADDRESS_COUNT // 10) == 0:
                    memory_samples_mb.append(read_memory_mb(pid))
            duration_s, end_time = time.monotonic() - start_time, time.time()
            wait_until(
                lambda: any(
                    batch.until > end_time + 2 for batch in read_batches(redis, stream)[-1:]
                )
            )
            peak_mb = read_memory_mb(pid, "VmHWM")
            cpu_ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
        tap.close()
        batches = read_batches(redis, stream)
    kernel_drops = next(batch.status for batch in reversed(batches) if batch.status)["kernel_drops"]
    rows = [
        ("Frames a second", f"{ADDRESS_COUNT / duration_s:,.0f}"),
        ("Lost", f"{ADDRESS_COUNT - sum(batch.reading_count for batch in batches):,}"),
        ("Of those, dropped by the kernel", f"{kernel_drops:,}"),
        (
            "Share of one core, start-up included",
            f"{sum(map(int, cpu_ticks)) / 100 / duration_s:.0%}",
        ),
        (f"Memory after {ADDRESS_COUNT // 10:,} addresses", f"{memory_samples_mb[0]:.1f} MB"),
        (f"Memory after {ADDRESS_COUNT:,} addresses", f"{memory_samples_mb[-1]:.1f} MB"),
        ("Peak memory", f"{peak_mb:.1f} MB"),
    ]
    return report.format_table(("Live", "Measured"), rows)


def benchmark_outage(directory):
    send_times, positions, health, leaked_identifiers = run_outage_scenario(directory, OUTAGE_S)
    times = np.array([position["time"] for position in positions])
    rows = [
        ("Devices heard by each of three agents", len(send_times)),
        ("Readings accepted from each", ", ".join(str(entry["readings"]) for entry in health)),
        ("Readings that came too late", sum(entry["skipped"].get("late", 0) for entry in health)),
        ("Positions stored", len(positions)),
        (
            "Largest error in time",
            f"{np.abs(times[:, None] - send_times).min(1).max() * 1000:.0f} ms",
        ),
        ("Addresses or network names in Redis, spools or logs", len(leaked_identifiers)),
    ]
    return report.format_table(("Outage", "Measured"), rows)


def main():
    sections = [argument for argument in sys.argv[1:] if argument != "--write"] or [
        "scapy",
        "live",
        "outage",
    ]
    paragraphs = []
    with (
        tempfile.TemporaryDirectory() as live_directory,
        tempfile.TemporaryDirectory() as directory,
    ):
        if "scapy" in sections:
            paragraphs += [
                "Frames per CPU second, best of three, on real probe requests. The agent parses,"
                " hashes the address and signature, and packs batches; scapy only dissects.",
                compare_with_scapy(),
            ]
        if "live" in sections:
            paragraphs += [
                "The phones' frames, each from a new address, are written to a tap device that the"
                " real agent captures from and sends to Valkey. There is no radio.",
                benchmark_live_capture(Path(live_directory)),
            ]
        if "outage" in sections:
            paragraphs += [
                f"Redis is stopped for {OUTAGE_S} s while three agents hear made-up devices. Half"
                " way, one agent is killed and started again, and another's clock jumps from an"
                " hour ahead to an hour behind.",
                benchmark_outage(Path(directory)),
            ]
    report.publish_section("sniffer", "The sniffer agent", *paragraphs)


if __name__ == "__main__":
    main()
