"""The accuracy of clock alignment on a public recording, and its cost on a large file."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from benchmarks.commands import write_readings
from benchmarks.recorded import build_surveyed_context
from benchmarks.report import format_table, publish_section
from benchmarks.synthetic_crowd import HALL
from probetrack.cli.commands.track import track_recording
from probetrack.files.clock_alignment import ClockAlignment
from probetrack.files.recordings import Recording, read_chunks
from probetrack.files.site_file import write_site
from tests.support.clock_accuracy import (
    MAX_DRIFT_PPM,
    MAX_OFFSET_S,
    TRUTH_DELAY_S,
    measure_errors_m,
)

SEED_COUNT = 10
READING_COUNT = 10_200_000


def measure_cost(directory: Path) -> str:
    """Compare the processor time of `track` with that of aligning its chunks with wrong clocks."""
    write_site(site_path := directory / "site.toml", HALL)
    output_path = directory / "positions.csv"
    track_recording(site_path, [write_readings(directory / "warm.csv", 600_000)], output_path)
    path = write_readings(directory / "large.csv", READING_COUNT)
    start_s = time.process_time()
    track_recording(site_path, [path], output_path)
    track_s = time.process_time() - start_s
    chunks = list(read_chunks([path], HALL, Recording()))

    def measure_alignment_s() -> float:
        start_s = time.process_time()
        copies = (
            (readings.view(np.uint8).copy().view(readings.dtype), {}) for readings, _ in chunks
        )
        for _ in ClockAlignment().align_chunks(copies, HALL.sniffer_ids):
            pass
        return time.process_time() - start_s

    agreeing_s = measure_alignment_s()
    offsets_s = np.random.default_rng(0).uniform(-MAX_OFFSET_S, MAX_OFFSET_S, len(HALL.sniffers))
    for readings, _ in chunks:
        readings["time"] += offsets_s[readings["sniffer"]]
    skewed_s = measure_alignment_s()
    tracemalloc.start()
    measure_alignment_s()
    peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    base_s = track_s - agreeing_s
    return (
        f"On {sum(len(readings) for readings, _ in chunks):,} simulated readings, alignment adds"
        f" {agreeing_s / base_s:.0%} to the processor time of `track` if the clocks agree, and"
        f" {skewed_s / base_s:.0%} if all are wrong. Its peak memory is {peak_mb:.0f} MB, including"
        " the chunks that it is processing."
    )


def main() -> None:
    rows = []
    for case in ("office/phones", "office/single"):
        recorded_m, unaligned_m, aligned_m = measure_errors_m(
            build_surveyed_context("office"), case, SEED_COUNT
        )
        worst_m = np.abs(np.subtract(aligned_m, recorded_m)).max()
        errors_m = (recorded_m, np.mean(unaligned_m), np.mean(aligned_m), worst_m)
        rows.append([case, *(f"{error_m:.3f}" for error_m in errors_m)])
    with tempfile.TemporaryDirectory() as directory_name:
        cost = measure_cost(Path(directory_name))
    publish_section(
        "clocks",
        "Clock alignment",
        f"Mean live error of `ukf` in metres, over {SEED_COUNT} seeds. Each sniffer's clock gets a"
        f" simulated offset of up to ±{MAX_OFFSET_S:.0f} s and a drift of up to"
        f" ±{MAX_DRIFT_PPM:.0f} ppm. An error common to all clocks is unobservable, so the truth is"
        " timed by the clock that the aligner chose as its reference. In every column the truth is"
        f" also delayed by {TRUTH_DELAY_S} s, since the scorer ignores a position that is a few"
        " milliseconds later than a truth row.",
        format_table(
            ("Case", "Recorded clocks", "Unaligned", "Aligned", "Worst seed's change"), rows
        ),
        cost,
    )


if __name__ == "__main__":
    main()
