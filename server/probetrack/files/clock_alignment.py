"""Run the clock aligner over a recording's chunks, and describe what it found."""

import pickle
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from probetrack.common.identifiers import Labels
from probetrack.common.records import ReadingArray
from probetrack.track.clocks.aligner import ClockAligner, ClockReport
from probetrack.track.validation import FILE_FUTURE_TOLERANCE_S


@dataclass
class ClockAlignment:
    """Aligns input, and collects what it finds. `warnings` gets a sentence for each correction."""

    warnings: list[str] = field(default_factory=list)
    is_single_sniffer: bool = False  # All input is one sniffer's, whatever its names.
    reports: dict[str, ClockReport] = field(default_factory=dict)  # by sniffer name

    def align_chunks(
        self,
        chunks: Iterable[tuple[ReadingArray, Labels]],
        sniffer_names: Sequence[str],
        *,
        is_chronological: bool = False,
    ) -> Iterator[tuple[ReadingArray, Labels]]:
        """Yield the same chunks with corrected times, after buffering all in an anonymous file.

        The readings' `sniffer` indexes `sniffer_names`, which may grow until `chunks` ends.
        """
        aligner = ClockAligner(
            time.time() + FILE_FUTURE_TOLERANCE_S,
            is_chronological=is_chronological,
            is_single_sniffer=self.is_single_sniffer,
        )
        with tempfile.TemporaryFile() as temporary_file:
            chunk_count = 0
            for chunk in chunks:
                aligner.add_readings(chunk[0])
                pickle.dump(chunk, temporary_file)
                chunk_count += 1
            aligner.estimate_offsets()
            reports = aligner.build_reports(sniffer_names)
            self.reports |= reports
            self.warnings += _describe_corrections(reports)
            temporary_file.seek(0)
            for _ in range(chunk_count):
                chunk = pickle.load(temporary_file)
                aligner.correct_times(chunk[0])
                yield chunk

    def align_readings(self, readings: ReadingArray, sniffer_names: Sequence[str]) -> ReadingArray:
        """Return the readings of a table with corrected times. `readings` may be modified."""
        [(aligned_readings, _)] = self.align_chunks([(readings, {})], sniffer_names)
        return aligned_readings


def _describe_corrections(reports: Mapping[str, ClockReport]) -> Iterator[str]:
    """Yield a sentence for each change that was made to a sniffer's times."""
    for sniffer_id, report in reports.items():
        if report.wrap_count:
            yield (
                f"The 32-bit microsecond timer of {sniffer_id!r} wrapped"
                f" {_format_times(report.wrap_count)}; unwrapped its times."
            )
        if report.reboot_count:
            downtime = "" if report.is_corrected else ", assuming no downtime"
            yield (
                f"The clock of {sniffer_id!r} restarted {_format_times(report.reboot_count)}, as"
                f" in a reboot; made its times continuous{downtime}."
            )
        if report.is_corrected:
            direction = "behind" if report.offset_s < 0 else "ahead of"
            change_count = report.segment_count - 1
            changes = f", and its offset changes {_format_times(change_count)}" * bool(change_count)
            yield (
                f"The clock of {sniffer_id!r} starts {abs(report.offset_s):,.3f} s {direction} that"
                f" of {report.reference!r} and drifts by {report.drift_ppm:+z.0f} ppm{changes};"
                f" corrected it from {report.match_count:,} shared transmissions."
            )


def _format_times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"
