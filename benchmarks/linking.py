"""Measure the precision and recall of address links, and the pipeline's CPU cost."""

import time
from unittest.mock import patch

import numpy as np

from benchmarks import report
from probetrack.common.records import allocate_readings
from probetrack.radio.tracking_context import build_tracking_context
from probetrack.simulate.scenario import DEFAULT_START, Scenario
from probetrack.simulate.simulation import Simulation
from probetrack.simulate.venue import build_empty_room, build_venue
from probetrack.track.association.parameters import LINKER
from probetrack.track.pipeline import Pipeline
from tests.support.phones import (
    CHANNEL_1_MHZ,
    LinkScore,
    overlap_recordings,
    read_phones,
    score_links,
)
from tests.support.shared_data import SHARED_DIRECTORY
from tests.support.tracking import override_tracking_settings

SEEDS = (1001, 1002, 1003)  # The model was tuned on seed 1.
MINUTES_BY_PEOPLE = {20: 240, 200: 30, 2_000: 5}


class NullTracker:
    """A tracker that does no work and puts every burst inside the site."""

    state_dtype = np.dtype([("unused", "u1")])

    def update(self, states, assigned, positions):
        positions["method"] = 1


def create_pipeline_without_tracker(site) -> Pipeline:
    with patch("probetrack.track.pipeline.make_tracker", return_value=NullTracker()):
        return Pipeline(build_tracking_context(site))


def track_recording(pipeline: Pipeline, readings):
    return np.concatenate([step.positions for step in pipeline.process_recording(readings)])


def sum_scores(scores):
    return LinkScore(*np.sum(scores, axis=0).tolist())


def get_entity_counts(score):
    return score.device_count, score.address_count, score.visit_count


def check_cross_scan_links(positions, radios):
    """Return whether each link over a gap longer than a scan is correct."""
    order = np.argsort(positions["visit"], kind="stable")
    after, before = positions[order[1:]], positions[order[:-1]]
    is_link = (after["visit"] == before["visit"]) & (after["device"] != before["device"])
    return (np.diff(radios[order]) == 0)[
        is_link & (after["time"] - before["time"] > LINKER.max_scan_duration_s)
    ]


def measure_venue(people, minutes):
    site, scores, cross_scan_results = build_venue(people), [], []
    for seed in SEEDS:
        run = Simulation(site, Scenario(people=people, seed=seed, duration_s=60 * minutes)).run()
        positions = track_recording(create_pipeline_without_tracker(site), run.readings)
        radios = run.truth_of(positions)["radio"]
        scores.append(score_links(positions, radios))
        cross_scan_results += check_cross_scan_links(positions, radios).tolist()
    total_score, min_precision = sum_scores(scores), min(score.precision for score in scores)
    return (
        f"{people:,}",
        minutes,
        *(f"{count:,}" for count in (*get_entity_counts(total_score), total_score.link_count)),
        f"{total_score.precision:.1%} ({min_precision:.1%})",
        f"{np.mean(cross_scan_results):.1%}",
        f"{total_score.recall:.1%}",
    )


def measure_phones():
    phones = list(read_phones().values())
    one_channel = [readings[readings["frequency"] == CHANNEL_1_MHZ] for readings in phones]
    normalised = [readings.copy() for readings in one_channel]
    for readings in normalised:
        readings["rssi"] -= 25 + np.quantile(readings["rssi"], 0.9).round()
    for name, recordings in (
        ("Channels 1, 6 and 11", phones),
        ("Channel 1", one_channel),
        ("Channel 1, RSSI equalized across phones", normalised),
    ):
        scores = []
        for seed in SEEDS:
            readings, phone_by_address = overlap_recordings(recordings, seed)
            positions = track_recording(
                create_pipeline_without_tracker(build_empty_room()), readings
            )
            radios = np.array([phone_by_address[device] for device in positions["device"].tolist()])
            scores.append(score_links(positions, radios))
        total_score = sum_scores(scores)
        means = (round(count / len(SEEDS)) for count in get_entity_counts(total_score))
        yield name, *means, f"{total_score.precision:.1%}", f"{total_score.recall:.1%}"


def generate_flood_batch(rng, start, burst_count=1_250, sniffer_count=12):
    """Return 0.05 s of readings from new addresses, each received twice by every sniffer."""
    readings = allocate_readings(sniffer_count * 2 * burst_count).reshape(
        sniffer_count, 2, burst_count
    )
    readings["time"] = start + np.sort(rng.uniform(0, 0.03, burst_count)) + np.array([[0], [0.02]])
    readings["device"], readings["randomized"] = rng.integers(2**63, size=burst_count), True
    readings["signature"] = rng.zipf(1.3, burst_count) % 1_000
    readings["sequence"] = rng.integers(4_096, size=burst_count)
    readings["sniffer"] = np.arange(sniffer_count).reshape(-1, 1, 1)
    readings["rssi"] = rng.integers(-90, -40, readings.shape)
    return readings.ravel()


def measure_cpu_cost(link_addresses):
    pipeline = create_pipeline_without_tracker(
        override_tracking_settings(build_venue(200), link_addresses=link_addresses)
    )
    rng, cpu_times_s = np.random.default_rng(0), []
    for start in DEFAULT_START + 0.05 * np.arange(240):
        readings, cpu_start_s = generate_flood_batch(rng, start), time.process_time()
        pipeline.process_readings(readings, start + 0.05)
        cpu_times_s.append(time.process_time() - cpu_start_s)
    core_fraction = np.mean(cpu_times_s[140:]) / 0.05  # the track table is full from step 140
    return (
        "on" if link_addresses else "off",
        f"{len(pipeline.get_open_visits()):,}",
        f"{core_fraction:.0%}",
    )


def main():
    count_headings = ["Devices", "Addresses", "Visits"]
    paragraphs = [
        "A link is a change of address within a visit. Precision is the fraction of links whose"
        " two addresses belong to one radio. Recall is the fraction found of the links needed to"
        " join all of each radio's addresses. Linking uses no positions, so the pipeline runs"
        " here without a tracker, and passers-by are scored too.",
        f"Simulated venues, summed over {len(SEEDS)} seeds that were not used for tuning:",
        report.format_table(
            [
                *("People", "Minutes", *count_headings, "Links"),
                *("Precision (worst seed)", "Precision across scans", "Recall"),
            ],
            [measure_venue(*size) for size in MINUTES_BY_PEOPLE.items()],
        ),
    ]
    if (SHARED_DIRECTORY / "phones").exists():
        paragraphs += [
            "The first 1,000 s of each of eleven real phones (ProbingPatternsDataset,"
            " Politecnico di Milano), shifted in time to overlap at one sniffer. Results are the"
            f" mean of {len(SEEDS)} random shifts. The linker's timing parameters were fitted to"
            " these phones, so this is not a held-out test. Visits is the number of devices"
            " estimated after linking.",
            report.format_table(
                ["Captured channels", *count_headings, "Precision", "Recall"], measure_phones()
            ),
        ]
    paragraphs += [
        "CPU use of the pipeline without its tracker, at 25,000 new addresses and 600,000"
        " readings per second in 20 steps per second, with 1,000 Zipf-distributed signatures:",
        report.format_table(
            ["Linking", "Live tracks", "CPU, % of one core"], map(measure_cpu_cost, (True, False))
        ),
    ]
    report.publish_section("linking", "Address linking", *paragraphs)


if __name__ == "__main__":
    main()
