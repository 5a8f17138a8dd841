"""Merge the readings that several runs supplied for one period, so that each is used once.

A reading is identified by its sniffer, device and time. Times are compared to the millisecond,
which is the precision of a CSV file.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from probetrack.common.records import READING, Ints, ReadingArray

_IDENTITY = ("sniffer", "device", "time_ms")
# Two pseudonyms are one device if at least this fraction of each one's readings coincide.
_MIN_MATCH_FRACTION = 0.5


def merge_readings(readings_by_run: Sequence[ReadingArray]) -> ReadingArray:
    """Return the distinct readings in time order. Of equal ones, the earliest run's is kept.

    Within one run, readings that differ in RSSI or frequency are distinct even at the same time,
    since a clock of low resolution gives several frames one time.
    """
    parts, known = [np.zeros(0, READING)], None
    for readings in readings_by_run:
        table = _build_table(readings).with_row_index()
        # Unlike the rows themselves, their 64-bit hashes can be compared in one fast pass.
        hashes = table.select("sniffer", "device", "time", "rssi", "frequency").hash_rows()
        table = table.filter(hashes.is_first_distinct())
        if known is not None:
            table = table.join(known, _IDENTITY, "anti", maintain_order="left")
        known = table.select(_IDENTITY) if known is None else known.vstack(table.select(_IDENTITY))
        parts.append(readings.take(table["index"].to_numpy()))
    merged = np.concatenate(parts, dtype=READING)
    return merged.take(np.argsort(merged["time"], kind="stable"))


class PseudonymMatcher:
    """Finds the pseudonyms under which different runs have the same device.

    Each replay hashes addresses with a random key, and the live keys are destroyed, so one address
    has a pseudonym for each run. Its readings have the same sniffers, times and RSSI in all of
    them. Use an instance for one key day only, or it could link a device across days.
    """

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}  # a disjoint-set forest
        self._replacements: tuple[Ints, Ints] | None = None

    def add_readings(self, readings_by_run: Sequence[ReadingArray]) -> None:
        """Compare the runs' readings of one period, which must all have pseudonyms."""
        tables = [_build_table(readings) for readings in readings_by_run if len(readings)]
        for index, later in enumerate(tables):
            for earlier in tables[:index]:
                for device, other_device in _match_devices(earlier, later):
                    root, other_root = self._find_root(device), self._find_root(other_device)
                    if root != other_root:
                        self._parents[other_root] = root
        self._replacements = None

    def replace_pseudonyms(self, readings: ReadingArray) -> None:
        """Give each matched device in `readings` one pseudonym, in place."""
        if not self._parents:
            return
        if self._replacements is None:
            matched = sorted(self._parents)
            self._replacements = np.array(matched), np.array([*map(self._find_root, matched)])
        devices, roots = self._replacements
        indexes = np.searchsorted(devices, readings["device"]) % len(devices)
        is_matched = devices[indexes] == readings["device"]
        readings["device"][is_matched] = roots[indexes[is_matched]]

    def _find_root(self, device: int) -> int:
        while device in self._parents:
            device = self._parents[device]
        return device


def _match_devices(first: pl.DataFrame, second: pl.DataFrame) -> list[tuple[int, int]]:
    """Return one-to-one pairs of a device that only `first` has and one that only `second` has."""
    first, second = _select_comparable(first, second), _select_comparable(second, first)
    pairs = (
        first.join(second, ("sniffer", "time_ms", "rssi"))
        .group_by("device", "device_right")
        .agg(fraction=pl.len() / pl.max_horizontal("total", "total_right").first())
        .filter(pl.col("fraction") >= _MIN_MATCH_FRACTION)
        .sort("fraction", "device", "device_right", descending=True)
    )
    matches, matched_devices = [], set[int]()
    for device, other_device, _ in pairs.iter_rows():
        if matched_devices.isdisjoint((device, other_device)):
            matches.append((device, other_device))
            matched_devices.update((device, other_device))
    return matches


def _select_comparable(table: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    """Keep the readings within `other`'s sniffers and time range, of devices that it lacks."""
    return table.filter(
        pl.col("time_ms").is_between(
            pl.lit(other["time_ms"].min()), pl.lit(other["time_ms"].max())
        ),
        pl.col("sniffer").is_in(other["sniffer"].unique().implode()),
        ~pl.col("device").is_in(other["device"].unique().implode()),
    ).with_columns(total=pl.len().over("device"))


def _build_table(readings: ReadingArray) -> pl.DataFrame:
    names = ("sniffer", "device", "time", "rssi", "frequency")
    table = pl.DataFrame({name: np.ascontiguousarray(readings[name]) for name in names})
    return table.with_columns(time_ms=(pl.col("time") * 1_000).round().cast(pl.Int64))
