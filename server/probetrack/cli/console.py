"""Progress bars and reports of skipped readings, on standard error."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import Progress

from probetrack.common.logs import print_status

_SKIP_REASONS = {
    "unknown_sniffer": "from a sniffer that is not in the site",
    "impossible_rssi": "with a missing or impossible RSSI",
    "impossible_time": "with a time before 1970 or in the future",
    "unplaced_sniffer": "from a sniffer with no position (give one, or calibrate with a survey)",
    "late": "that came too late",
}


def print_skipped_readings(
    skipped: Mapping[str, int], unknown_sniffers: Counter[str], warnings: Iterable[str] = ()
) -> None:
    for warning in warnings:
        print_status(warning)
    for reason, count in skipped.items():
        names = ", ".join(repr(name) for name, _ in unknown_sniffers.most_common(5))
        detail = f": {names}" if reason == "unknown_sniffer" else ""
        print_status(f"Skipped {count:,} readings {_SKIP_REASONS[reason]}{detail}.")


@contextmanager
def show_progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar, which is shown only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)


def iterate_with_progress[Item](
    items: Iterable[Item], description: str, total: int | None
) -> Iterator[Item]:
    with show_progress_bar(description, total) as advance:
        for item in items:
            yield item
            advance(1)
