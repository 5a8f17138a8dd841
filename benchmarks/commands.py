"""Start-up times, and how commands' time and memory grow with their input."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from scapy.utils import RawPcapWriter

from benchmarks.report import format_table, publish_section
from benchmarks.synthetic_crowd import HALL, Crowd, get_previous_noon
from probetrack.common.tabular import format_device_names
from probetrack.files.site_file import write_site
from probetrack.simulate.frames import generate_frames
from tests.support.processes import (
    measure_peak_heap_mb,
    read_peak_rss_mb,
    run_server_process,
    wait_for_service_pid,
)
from tests.support.servers import Server, build_environment, wait_until

READING_COUNTS = (1_200_000, 12_000_000)
FRAME_COUNTS = (200_000, 2_000_000)
RADIOTAP_LINK_TYPE = 127
DEVICE_COUNT = 10_000
BURST_PERIOD_S = 2.0
READINGS_PER_S = DEVICE_COUNT / BURST_PERIOD_S * len(HALL.sniffers)


class ResourceUsage(NamedTuple):
    duration_s: float
    peak_mb: float


def measure_command(*arguments: object, **environment: str) -> ResourceUsage:
    """Run a probetrack command, and return its wall time and peak heap size."""
    command = [sys.executable, "-m", "probetrack", *map(str, arguments)]
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, env=build_environment(**environment), stdout=subprocess.DEVNULL
    ) as process:
        peak_mb = measure_peak_heap_mb(process)
    return ResourceUsage(time.perf_counter() - start_time, peak_mb)


def write_readings(path: Path, reading_count: int) -> Path:
    """Write about `reading_count` readings as CSV. One device in ten has a stable address."""
    stable_crowd = Crowd(DEVICE_COUNT // 10, BURST_PERIOD_S, new_addresses=False, seed=2)
    randomized_crowd = Crowd(
        DEVICE_COUNT - DEVICE_COUNT // 10, BURST_PERIOD_S, new_addresses=True, seed=3
    )
    with path.open("wb") as file:
        for offset_s in range(0, round(reading_count / READINGS_PER_S), 10):
            time_range = get_previous_noon() + offset_s, get_previous_noon() + offset_s + 10
            readings = np.concatenate(
                [
                    stable_crowd.generate_readings(*time_range),
                    randomized_crowd.generate_readings(*time_range),
                ]
            )
            rows = pl.DataFrame(readings).with_columns(
                device=format_device_names(readings["device"], {}),
                sniffer=pl.format("s{}", "sniffer"),
            )
            rows.sort("time").write_csv(file, include_header=offset_s == 0, float_precision=3)
    return path


def write_capture(path: Path, frame_count: int) -> Path:
    """Write one sniffer's capture of 100 devices, with about `frame_count` frames."""
    crowd = Crowd(100, 60, new_addresses=True)
    duration_s = frame_count * 0.6  # 100 devices send one frame each per 60 s.
    with RawPcapWriter(str(path), linktype=RADIOTAP_LINK_TYPE) as writer:
        writer.write_header(None)
        for chunk_start_time in np.arange(
            get_previous_noon() - duration_s, get_previous_noon(), 6_000
        ):
            readings = crowd.generate_readings(chunk_start_time, chunk_start_time + 6_000)[
                :: len(HALL.sniffers)
            ]
            readings["device"] %= 2**48
            for timestamp, _, frame in generate_frames(readings):
                writer.write_packet(frame, sec=int(timestamp), usec=int(timestamp % 1 * 1e6))
    return path


def measure_export(server: Server, server_pid: int, site_id: str) -> ResourceUsage:
    start_time = time.perf_counter()
    with server.api.stream("GET", f"/sites/{site_id}/positions?format=csv") as response:
        assert sum(chunk.count(b"\n") for chunk in response.raise_for_status().iter_bytes()) > 1
    return ResourceUsage(
        time.perf_counter() - start_time, read_peak_rss_mb(wait_for_service_pid(server_pid, "api"))
    )


def main() -> None:
    results: dict[str, list[ResourceUsage]] = {}
    with tempfile.TemporaryDirectory() as directory_name:
        work_directory = Path(directory_name)
        write_site(site_path := work_directory / "site.toml", HALL)
        csv_paths = [
            write_readings(work_directory / f"{size}.csv", size) for size in READING_COUNTS
        ]
        measure_command("track", site_path, csv_paths[0], "--refine", "--out", os.devnull)
        for options in ([], ["--refine"]):
            label = " ".join(["`track", *options]) + "`"
            results[label] = [
                measure_command("track", site_path, path, *options, "--out", os.devnull)
                for path in csv_paths
            ]
        captures = [write_capture(work_directory / f"{size}.pcap", size) for size in FRAME_COUNTS]
        measure_command("count", captures[0], "--out", os.devnull)
        results["`count`"] = [
            measure_command("count", capture, "--out", os.devnull) for capture in captures
        ]
        results["`track`, a capture"] = [
            measure_command("track", site_path, f"s0={capture}", "--out", os.devnull)
            for capture in captures
        ]
        with run_server_process(work_directory / "data") as (process, server):
            environment = {"PROBETRACK_URL": server.url, "PROBETRACK_TOKEN": server.token}
            for site_id in ("warm", "small", "large"):
                server.add_site(site_id, HALL)
            measure_command("replay", csv_paths[0], "--site", "warm", **environment)
            for site_id, path in zip(("small", "large"), csv_paths, strict=True):
                results.setdefault("`replay`", []).append(
                    measure_command("replay", path, "--site", site_id, **environment)
                )
                results.setdefault("CSV export", []).append(
                    measure_export(server, process.pid, site_id)
                )
        start_time = time.perf_counter()
        with run_server_process(work_directory / "data") as (_, server):
            ready_s = time.perf_counter() - start_time
            wait_until(lambda: server.api.get("/sites/warm/status").json()["worker"])
            tracking_s = time.perf_counter() - start_time
    help_s = min(measure_command("--help").duration_s for _ in range(5))
    rows = [
        (
            label,
            f"{small_s:.1f}",
            f"{large_s:.1f}",
            f"{large_s / small_s:.1f}",
            f"{small_mb:.0f}",
            f"{large_mb:.0f}",
        )
        for label, ((small_s, small_mb), (large_s, large_mb)) in results.items()
    ]
    publish_section(
        "commands",
        "Commands",
        f"`--help` takes {help_s:.2f} s. A warm `serve` answers after {ready_s:.1f} s, and its"
        f" worker holds its sites after {tracking_s:.1f} s.",
        f"Whole commands, with kernels compiled, on synthetic files of {READING_COUNTS[0]:,} and"
        f" {READING_COUNTS[1]:,} readings in which one device in ten keeps its address."
        " `replay` includes refinement. Memory is the command's peak heap, or for the export the"
        " API's peak size. The large file fills the table of live tracks,"
        " and `--refine` holds open visits.",
        f"The captures hold {FRAME_COUNTS[0]:,} and {FRAME_COUNTS[1]:,} frames of one sniffer.",
        format_table(("", "Small, s", "Large, s", "Ratio", "Small, MB", "Large, MB"), rows),
    )


if __name__ == "__main__":
    main()
