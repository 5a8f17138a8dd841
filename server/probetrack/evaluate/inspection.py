"""Summarise each sniffer's readings in a recording, and list what looks wrong with them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from probetrack.common.records import Ints, ReadingArray
from probetrack.track.bursts import BurstAssembler
from probetrack.track.clocks.aligner import ClockReport
from probetrack.track.clocks.restarts import MAX_BOOT_TIME
from probetrack.track.validation import ReadingStatus, validate_readings

_RSSI_BIN_COUNT = 129  # bin i counts the readings of -i dBm
# Ratios are not judged on fewer readings or bursts than this.
_MIN_COUNT = 30
_MIN_SHARED_FRACTION = 0.05
_MAX_MISSING_RSSI_FRACTION = 0.1
_MAX_MODAL_RSSI_FRACTION = 0.95
# A sniffer with less than this fraction of its readings on one channel is hopping.
_MIN_MAIN_CHANNEL_FRACTION = 0.8
# A sniffer is reported if it covers less than this fraction of the median sniffer's duration.
_MIN_DURATION_FRACTION = 0.5


@dataclass
class SnifferSummary:
    reading_count: int = 0
    start_time: float = np.inf
    end_time: float = -np.inf
    frequency_counts: Counter[int] = field(default_factory=Counter)  # by MHz, where known
    rssi_counts: Ints = field(default_factory=lambda: np.zeros(_RSSI_BIN_COUNT, np.int64))
    burst_count: int = 0
    shared_burst_count: int = 0  # the bursts that another sniffer received too

    def compute_rssi_quantiles_dbm(self, quantiles: Sequence[float]) -> list[int]:
        """Return the quantiles of the valid RSSI values, or an empty list if there is none."""
        if not self.rssi_counts.any():
            return []
        values_dbm = -np.arange(_RSSI_BIN_COUNT)
        result = np.quantile(values_dbm, quantiles, weights=self.rssi_counts, method="inverted_cdf")
        return [int(value_dbm) for value_dbm in result]


def summarize_sniffers(
    segments: Iterable[tuple[ReadingArray, float]], sniffer_ids: Sequence[str]
) -> dict[str, SnifferSummary]:
    """`segments` are readings with the watermark after them, the last of which is infinite."""
    sniffer_count = len(sniffer_ids)
    summaries = [SnifferSummary() for _ in sniffer_ids]
    assembler = BurstAssembler(sniffer_count)
    for readings, watermark in segments:
        statuses = validate_readings(readings, np.ones(sniffer_count, np.bool_), -np.inf, np.inf)
        has_rssi = statuses != ReadingStatus.IMPOSSIBLE_RSSI
        for sniffer in np.unique(readings["sniffer"]).tolist():
            summary, is_own = summaries[sniffer], readings["sniffer"] == sniffer
            times, frequencies_mhz = readings["time"][is_own], readings["frequency"][is_own]
            summary.reading_count += len(times)
            summary.start_time = min(summary.start_time, float(times.min()))
            summary.end_time = max(summary.end_time, float(times.max()))
            summary.frequency_counts.update(frequencies_mhz[frequencies_mhz > 0].tolist())
            rssi_bins = -readings["rssi"][is_own & has_rssi].round().astype(np.int64)
            summary.rssi_counts += np.bincount(rssi_bins, minlength=_RSSI_BIN_COUNT)
        # A reading with no RSSI still shows that its sniffer received the burst.
        detections = readings.copy()
        detections["rssi"] = -50
        bursts = assembler.assemble_bursts(detections, watermark)
        sniffers, counts = bursts.measurements["sniffer"], bursts.rows["count"]
        shared_sniffers = sniffers[np.repeat(counts > 1, counts)]
        for summary, burst_count, shared_count in zip(
            summaries,
            np.bincount(sniffers, minlength=sniffer_count).tolist(),
            np.bincount(shared_sniffers, minlength=sniffer_count).tolist(),
            strict=True,
        ):
            summary.burst_count += burst_count
            summary.shared_burst_count += shared_count
    return {
        sniffer_id: summary
        for sniffer_id, summary in zip(sniffer_ids, summaries, strict=True)
        if summary.reading_count
    }


def list_problems(
    summaries: Mapping[str, SnifferSummary], clocks: Mapping[str, ClockReport], max_time: float
) -> Iterator[tuple[str, str]]:
    """Yield (sniffer id, a sentence with no subject). A time after `max_time` is impossible."""
    median_duration_s = median(each.end_time - each.start_time for each in summaries.values())
    main_frequencies_mhz = Counter(
        frequency_mhz
        for summary in summaries.values()
        for frequency_mhz, _ in summary.frequency_counts.most_common(1)
    )
    references = Counter(clock.reference for clock in clocks.values() if clock.reference)
    for sniffer_id, summary in summaries.items():
        problems = [*_list_time_problems(summary, median_duration_s, max_time)]
        problems += _list_rssi_problems(summary)
        if len(summaries) > 1:
            problems += _list_channel_problems(summary, main_frequencies_mhz)
            reference = clocks[sniffer_id].reference if sniffer_id in clocks else None
            problems += _list_sharing_problems(summary, reference, references)
        yield from ((sniffer_id, problem) for problem in problems)


def _list_time_problems(
    summary: SnifferSummary, median_duration_s: float, max_time: float
) -> Iterator[str]:
    if summary.start_time < MAX_BOOT_TIME:
        yield "has times from boot or before 1974, so their date is unknown."
    if summary.end_time > max_time:
        yield "has times in the future, which other commands skip."
    duration_s = summary.end_time - summary.start_time
    if (
        summary.reading_count >= _MIN_COUNT
        and duration_s < _MIN_DURATION_FRACTION * median_duration_s
    ):
        yield f"covers {duration_s:,.0f} s, and the median sniffer {median_duration_s:,.0f} s."


def _list_rssi_problems(summary: SnifferSummary) -> Iterator[str]:
    valid_count = int(summary.rssi_counts.sum())
    missing_fraction = 1 - valid_count / summary.reading_count
    if missing_fraction > _MAX_MISSING_RSSI_FRACTION:
        yield f"has no usable RSSI in {missing_fraction:.0%} of its readings."
    if valid_count >= _MIN_COUNT:
        modal_fraction = summary.rssi_counts.max() / valid_count
        if modal_fraction > _MAX_MODAL_RSSI_FRACTION:
            modal_dbm = -summary.rssi_counts.argmax()
            yield f"reports {modal_dbm} dBm in {modal_fraction:.0%} of its readings."


def _list_channel_problems(
    summary: SnifferSummary, main_frequencies_mhz: Counter[int]
) -> Iterator[str]:
    for frequency_mhz, count in summary.frequency_counts.most_common(1):
        [(usual_mhz, _)] = main_frequencies_mhz.most_common(1)
        if count < _MIN_MAIN_CHANNEL_FRACTION * summary.frequency_counts.total():
            yield "changes channel. Lock all sniffers to one channel."
        elif frequency_mhz != usual_mhz:
            yield f"is on {frequency_mhz} MHz, and others on {usual_mhz} MHz. Use one channel."


def _list_sharing_problems(
    summary: SnifferSummary, reference: str | None, references: Counter[str]
) -> Iterator[str]:
    if summary.shared_burst_count <= _MIN_SHARED_FRACTION * summary.burst_count:
        yield (
            f"shares {summary.shared_burst_count:,} of its {summary.burst_count:,} bursts. Check"
            " that the sniffers ran at the same time, in range of the same devices, and that their"
            " addresses were hashed with one key."
        )
    elif reference and reference != (main_reference := references.most_common(1)[0][0]):
        yield f"shares too little with the group of {main_reference!r} to compare their clocks."
