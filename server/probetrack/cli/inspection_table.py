"""The table that `inspect` prints."""

from collections.abc import Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from probetrack.evaluate.inspection import SnifferSummary
from probetrack.track.clocks.aligner import ClockReport
from probetrack_sniffer.capture.channels import get_channel_number

_HEADER = (
    "Sniffer",
    "Readings",
    "First",
    "Last",
    "Clock offset",
    "Channels",
    "RSSI 5/50/95%",
    "Bursts",
    "Shared",
)
_UNKNOWN = "-"
_MAX_LISTED_CHANNELS = 4
_MAX_DATE_TIME = 2**37  # in the year 6325; `datetime` overflows at the year 10000


def format_inspection_table(
    summaries: Mapping[str, SnifferSummary], clocks: Mapping[str, ClockReport], timezone: str
) -> str:
    rows = [_HEADER]
    rows += [
        (
            sniffer_id if sniffer_id.isprintable() else repr(sniffer_id),
            f"{summary.reading_count:,}",
            _format_time(summary.start_time, timezone),
            _format_time(summary.end_time, timezone),
            _format_clock(sniffer_id, clocks.get(sniffer_id)),
            _format_channels(summary),
            "/".join(map(str, summary.compute_rssi_quantiles_dbm([0.05, 0.5, 0.95]))) or _UNKNOWN,
            f"{summary.burst_count:,}",
            f"{summary.shared_burst_count / summary.burst_count:.0%}",
        )
        for sniffer_id, summary in sorted(summaries.items())
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
        for name, *cells in rows
    )


def _format_time(time: float, timezone: str) -> str:
    if not 0 <= time <= _MAX_DATE_TIME:
        return f"{time:.6g}"
    return f"{datetime.fromtimestamp(time, ZoneInfo(timezone)):%Y-%m-%d %H:%M:%S}"


def _format_clock(sniffer_id: str, clock: ClockReport | None) -> str:
    if clock is None or clock.reference is None:
        return _UNKNOWN
    if clock.reference == sniffer_id:
        return "reference"
    return f"{clock.offset_s:+z,.3f} s" if clock.is_corrected else "agrees"


def _format_channels(summary: SnifferSummary) -> str:
    channels = [str(get_channel_number(mhz)) for mhz, _ in summary.frequency_counts.most_common()]
    if len(channels) > _MAX_LISTED_CHANNELS:
        channels[_MAX_LISTED_CHANNELS:] = ["..."]
    return ",".join(channels) or _UNKNOWN
