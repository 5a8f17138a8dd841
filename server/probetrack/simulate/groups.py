"""Array operations on contiguous groups of rows, such as each phone's probes."""

import numpy as np

from probetrack.common.records import Bools, Floats, Ints


def expand_group_indexes(counts: Ints) -> Ints:
    """Return each row's group, where group i has counts[i] rows."""
    return np.repeat(np.arange(len(counts)), counts)


def is_group_start(group: Ints) -> Bools:
    """Return whether each row is the first of its group. `group` must be non-negative."""
    return np.diff(group, prepend=-1).astype(np.bool_)


def is_group_end(group: Ints) -> Bools:
    return np.diff(group, append=-1).astype(np.bool_)


def find_last_flagged(flags: Bools) -> Ints:
    """Return the index of the latest flagged row, at or before each row."""
    return np.maximum.accumulate(np.where(flags, np.arange(len(flags)), 0))


def compute_group_cumsum(values: Floats, group: Ints) -> Floats:
    """Return the cumulative sum of `values` within each group."""
    total = np.cumsum(values)
    sums: Floats = total - (total - values)[find_last_flagged(is_group_start(group))]
    return sums
