"""Data association: find the track that a new randomised address continues.

Recent bursts are candidates in a ring buffer, chained by the hash of their signature. For a new
address, each of the latest candidates in its chain gets the weight

    unclaimed probability * hazard(gap) * pattern likelihood ratio * sequence likelihood ratio

and one more weight stands for a phone that is none of them. Normalising gives posterior
probabilities, and a link is made where one reaches its threshold. No step uses a tracker's
positions, so a whole batch is linked before it is tracked. See docs/linking.md.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from probetrack.common.jit import routine
from probetrack.common.records import (
    NO_SEQUENCE,
    CheckpointArrays,
    Floats,
    Ints,
    MeasurementArray,
    from_stored_fields,
    to_stored_fields,
)
from probetrack.track.association.evidence import (
    DISTANCE_BIN_COUNT,
    SEQUENCE_MODULUS,
    compute_pattern_likelihood_ratio,
    compute_survival_and_hazard,
    get_distance_bin,
    is_sequence_continued,
)
from probetrack.track.association.parameters import LINKER
from probetrack.track.association.rssi_patterns import (
    PATTERN_SNIFFERS,
    RSSI,
    SNIFFER,
    compute_centroid_m,
    compute_pattern_distance_db,
    fill_pattern,
)

NO_INDEX = -1
RING_CAPACITY = 32_768
CHAIN_COUNT = 16_381
MAX_HYPOTHESES = 48
# Indexes into `LinkCandidates.serial_range`.
_OLDEST, _NEXT = range(2)
# A new burst is compared with the bursts this far back in the ring, to sample nonmatches.
_NONMATCH_LAGS = (2, 5, 11, 23)

CANDIDATE = np.dtype(
    [
        ("time", "<f8"),
        ("close", "<f8"),
        ("previous", "<i8"),  # the serial number of the previous candidate in its chain
        ("slot", "<i4"),  # of its track
        ("signature", "<u4"),
        ("x", "<f4"),
        ("y", "<f4"),
        ("unclaimed_probability", "<f4"),  # that no later address has continued it
        ("link_probability", "<f4"),  # that it continues an earlier candidate
        ("sequence_link_probability", "<f4"),  # that it also continues the sequence number
        ("chain_rate_per_s", "<f4"),  # its chain's bursts, with an exponential window of 1 s
        ("sequence", "<i2"),
        ("pattern_size", "u1"),  # 0 once it is no longer its track's latest burst
        ("is_new", "?"),  # its address had no track
    ],
    align=True,
)
type CandidateArray = NDArray[Any]
_STORED_FIELD_NAMES = {
    "unclaimed_probability": "open",
    "link_probability": "explained",
    "sequence_link_probability": "carried",
    "chain_rate_per_s": "crowding",
    "pattern_size": "size",
}


class _Hypotheses(NamedTuple):
    """Scratch space for the candidates that one new address may continue, (MAX_HYPOTHESES,)."""

    ring_indexes: Ints
    weights: Floats  # without the sequence likelihood ratio
    continues_sequence: Floats  # 1 or 0


class LinkCandidates(NamedTuple):
    """The linker's state. The candidate with serial number n is in row n % RING_CAPACITY."""

    rows: CandidateArray
    patterns: Ints  # (RING_CAPACITY, 2, PATTERN_SNIFFERS)
    chain_heads: Ints  # (CHAIN_COUNT,) the serial number of each chain's latest candidate
    serial_range: Ints  # (2,) the oldest serial number in the ring, and the next one to assign
    # (3, DISTANCE_BIN_COUNT) pattern distances between different phones, for patterns of 1,
    # of 2 or 3, and of more sniffers
    nonmatch_histograms: Floats
    nonmatch_probabilities: Floats  # (DISTANCE_BIN_COUNT,) scratch: one histogram, normalised
    hypotheses: _Hypotheses
    sniffer_m: Floats  # (S, 3)
    gate_margin_m: float  # the largest distance between the centroids of a stationary phone
    window_s: float  # the maximum gap, at most the shortest track timeout; 0 disables linking


def create_candidates(sniffer_m: Floats, window_s: float) -> LinkCandidates:
    points_m = np.unique(sniffer_m[:, :2], axis=0)
    spacings_m = KDTree(points_m).query(points_m, [2])[0] if len(points_m) > 1 else np.zeros(1)
    spacing_m = float(np.median(spacings_m))
    return LinkCandidates(
        rows=np.zeros(RING_CAPACITY, CANDIDATE),
        patterns=np.zeros((RING_CAPACITY, 2, PATTERN_SNIFFERS), np.int16),
        chain_heads=np.full(CHAIN_COUNT, NO_INDEX),
        serial_range=np.zeros(2, np.int64),
        nonmatch_histograms=np.tile(LINKER.nonmatch_prior_counts, (3, 1)),
        nonmatch_probabilities=np.zeros(DISTANCE_BIN_COUNT),
        hypotheses=_Hypotheses(
            np.zeros(MAX_HYPOTHESES, np.int64), np.zeros(MAX_HYPOTHESES), np.zeros(MAX_HYPOTHESES)
        ),
        sniffer_m=np.array(sniffer_m, np.float64),
        gate_margin_m=LINKER.gate_margin_m + LINKER.gate_margin_spacings * spacing_m,
        window_s=float(window_s),
    )


def save_candidates(candidates: LinkCandidates, watermark: float) -> CheckpointArrays:
    """Return a checkpoint of the candidates that a burst after `watermark` could still use."""
    indexes = np.arange(*candidates.serial_range) % RING_CAPACITY
    indexes = indexes[candidates.rows["close"][indexes] >= watermark - candidates.window_s - 1]
    return {
        "sightings": to_stored_fields(candidates.rows.take(indexes), _STORED_FIELD_NAMES),
        "patterns": candidates.patterns[indexes],
        "next_sighting": np.array(candidates.serial_range[_NEXT]),
        "strangers": candidates.nonmatch_histograms.copy(),
    }


def restore_candidates(
    candidates: LinkCandidates, checkpoint: CheckpointArrays, serial_by_slot: Ints
) -> None:
    """Fill empty `candidates` from `checkpoint`.

    Restoring renumbers the tracks' slots, so `serial_by_slot` gives each track's latest candidate.
    """
    rows = from_stored_fields(checkpoint["sightings"], _STORED_FIELD_NAMES)
    next_serial = checkpoint["next_sighting"]
    candidates.serial_range[:] = next_serial - len(rows), next_serial
    serials = np.arange(*candidates.serial_range)
    candidates.rows[serials % RING_CAPACITY] = rows
    candidates.patterns[serials % RING_CAPACITY] = checkpoint["patterns"]
    candidates.nonmatch_histograms[:] = checkpoint["strangers"]
    np.maximum.at(candidates.chain_heads, rows["signature"] % CHAIN_COUNT, serials)
    slots = np.flatnonzero(serial_by_slot >= candidates.serial_range[_OLDEST])
    candidates.rows["slot"][serial_by_slot[slots] % RING_CAPACITY] = slots


@routine
def add_candidate(
    candidates: LinkCandidates,
    burst: np.void,
    measurements: MeasurementArray,
    is_new_address: bool,
    is_stable_address: bool,
) -> int:
    """Append a randomised burst and return its serial number. The caller sets its `slot`."""
    serial_range, chain = candidates.serial_range, burst["signature"] % CHAIN_COUNT
    serial = serial_range[_NEXT]
    serial_range[_OLDEST] = max(serial_range[_OLDEST], serial + 1 - RING_CAPACITY)
    serial_range[_NEXT] = serial + 1
    row, previous_serial = candidates.rows[serial % RING_CAPACITY], candidates.chain_heads[chain]
    erase_candidate(candidates, serial)
    row["chain_rate_per_s"] = 1.0
    if _is_in_window(candidates, previous_serial, burst["close"]):
        previous = candidates.rows[previous_serial % RING_CAPACITY]
        decay = math.exp(previous["close"] - burst["close"])
        row["chain_rate_per_s"] += previous["chain_rate_per_s"] * decay
    row["previous"], candidates.chain_heads[chain] = previous_serial, serial
    row["time"], row["close"], row["is_new"] = burst["time"], burst["close"], is_new_address
    row["signature"], row["sequence"] = burst["signature"], burst["last_sequence"]
    row["unclaimed_probability"] = (
        LINKER.stable_address_change_probability if is_stable_address else 1.0
    )
    row["link_probability"], row["sequence_link_probability"] = 0.0, 0.0
    if row["chain_rate_per_s"] < LINKER.max_chain_rate_per_s:
        pattern = candidates.patterns[serial % RING_CAPACITY]
        row["pattern_size"] = pattern_size = fill_pattern(pattern, measurements)
        row["x"], row["y"] = compute_centroid_m(pattern, pattern_size, candidates.sniffer_m)
    return int(serial)


@routine
def erase_candidate(candidates: LinkCandidates, serial: int) -> None:
    """Erase a candidate's position, pattern and sequence number, so that nothing links to it."""
    if serial >= candidates.serial_range[_OLDEST]:
        index = serial % RING_CAPACITY
        row = candidates.rows[index]
        row["pattern_size"], row["slot"], row["sequence"] = 0, NO_INDEX, NO_SEQUENCE
        row["x"], row["y"] = 0.0, 0.0
        for i in range(PATTERN_SNIFFERS):
            candidates.patterns[index, SNIFFER, i] = candidates.patterns[index, RSSI, i] = 0


@routine
def find_predecessor_slot(
    candidates: LinkCandidates, serial: int, burst: np.void, day_start: float
) -> int:
    """Return the slot of the track that the new address's candidate continues, or NO_INDEX."""
    rows, patterns, hypotheses = candidates.rows, candidates.patterns, candidates.hypotheses
    new, pattern = rows[serial % RING_CAPACITY], patterns[serial % RING_CAPACITY]
    pattern_size = new["pattern_size"]
    if not pattern_size:
        return NO_INDEX
    _update_nonmatch_histogram(candidates, serial, day_start)

    # The horizon is how far back the search sees: the window, unless the ring or the limit on
    # hypotheses ends it sooner.
    horizon_s = candidates.window_s
    if _is_in_window(candidates, serial + 1 - RING_CAPACITY, new["close"]):
        horizon_s = burst["start"] - rows[(serial + 1) % RING_CAPACITY]["time"]
    hypothesis_count, address_count = 0, 1
    expected_links = LINKER.sequence_continuation_prior_weight
    expected_sequence_links = LINKER.sequence_continuation_prior * expected_links
    old_serial = new["previous"]
    for depth in range(MAX_HYPOTHESES):
        if not _is_in_window(candidates, old_serial, new["close"]):
            break
        index = old_serial % RING_CAPACITY
        old = rows[index]
        gap_s, old_serial = burst["start"] - old["time"], old["previous"]
        if depth == MAX_HYPOTHESES - 1:
            horizon_s = gap_s
        if old["signature"] != new["signature"]:
            continue
        address_count += old["is_new"]
        expected_sequence_links += old["sequence_link_probability"]
        expected_links += old["link_probability"]
        if not old["pattern_size"] or old["unclaimed_probability"] <= 0:
            continue
        # Links never cross the key change, and a radio uses one address at a time.
        if old["time"] < day_start or gap_s <= 0:
            continue
        gate_m = candidates.gate_margin_m + LINKER.max_speed_m_s * gap_s
        if (old["x"] - new["x"]) ** 2 + (old["y"] - new["y"]) ** 2 > gate_m**2:
            continue
        distance_db = compute_pattern_distance_db(
            pattern, pattern_size, patterns[index], old["pattern_size"]
        )
        pattern_ratio = compute_pattern_likelihood_ratio(
            distance_db, gap_s, candidates.nonmatch_probabilities
        )
        _, hazard_per_s = compute_survival_and_hazard(gap_s)
        weight = old["unclaimed_probability"] * hazard_per_s * pattern_ratio
        hypotheses.ring_indexes[hypothesis_count] = index
        hypotheses.weights[hypothesis_count] = weight
        hypotheses.continues_sequence[hypothesis_count] = is_sequence_continued(
            old["sequence"], burst["first_sequence"]
        )
        hypothesis_count += 1

    # The null hypothesis: the phone is new, or its last burst is beyond the horizon.
    horizon_s = max(horizon_s, 0.01)
    survival, _ = compute_survival_and_hazard(horizon_s)
    null_weight = address_count / horizon_s * survival
    continuation_rate = expected_sequence_links / expected_links
    return _resolve_hypotheses(candidates, new, hypothesis_count, null_weight, continuation_rate)


@routine
def _resolve_hypotheses(
    candidates: LinkCandidates,
    new: np.void,
    hypothesis_count: int,
    null_weight: float,
    continuation_rate: float,
) -> int:
    """Record each hypothesis's posterior, and return the slot of one that reaches its threshold.

    `continuation_rate` is the fraction of this signature's links that continue the sequence number.
    """
    ring_indexes, weights, continues_sequence = candidates.hypotheses
    sequence_ratio = continuation_rate * SEQUENCE_MODULUS / LINKER.max_sequence_step
    total_weight = null_weight
    for i in range(hypothesis_count):
        total_weight += weights[i] * (
            1 - continuation_rate + continues_sequence[i] * sequence_ratio
        )
    slot = NO_INDEX
    for i in range(hypothesis_count):
        old = candidates.rows[ring_indexes[i]]
        sequence_probability = weights[i] * continues_sequence[i] * sequence_ratio / total_weight
        probability = weights[i] * (1 - continuation_rate) / total_weight + sequence_probability
        new["link_probability"] += probability
        new["sequence_link_probability"] += sequence_probability
        old["unclaimed_probability"] -= probability
        is_same_scan = new["time"] - old["time"] < LINKER.max_scan_duration_s
        threshold = LINKER.within_scan_threshold if is_same_scan else LINKER.across_scans_threshold
        if probability >= threshold:
            slot = old["slot"]
    return slot


@routine
def _update_nonmatch_histogram(candidates: LinkCandidates, serial: int, day_start: float) -> None:
    """Count distances to bursts with other signatures, which must come from other phones.

    Then write the histogram for this candidate's pattern size to `nonmatch_probabilities`.
    """
    rows, patterns = candidates.rows, candidates.patterns
    new, pattern = rows[serial % RING_CAPACITY], patterns[serial % RING_CAPACITY]
    pattern_size = new["pattern_size"]
    size_class = 0 if pattern_size < 2 else 1 if pattern_size < 4 else 2
    counts = candidates.nonmatch_histograms[size_class]
    for lag in _NONMATCH_LAGS:
        index = (serial - lag) % RING_CAPACITY
        old = rows[index]
        is_recent = (
            _is_in_window(candidates, serial - lag, new["close"]) and old["time"] >= day_start
        )
        if is_recent and old["pattern_size"] and old["signature"] != new["signature"]:
            distance_db = compute_pattern_distance_db(
                pattern, pattern_size, patterns[index], old["pattern_size"]
            )
            counts[get_distance_bin(distance_db)] += 1
    total_count = 0.0
    for count in counts:
        total_count += count
    for i in range(len(counts)):
        candidates.nonmatch_probabilities[i] = counts[i] / total_count
        if total_count > LINKER.max_nonmatch_count:
            counts[i] = (counts[i] + LINKER.nonmatch_prior_counts[i]) / 2


@routine
def _is_in_window(candidates: LinkCandidates, serial: int, close_time: float) -> bool:
    """Whether `serial` is still in the ring, and closed at most `window_s` before `close_time`."""
    if serial < candidates.serial_range[_OLDEST]:
        return False
    row = candidates.rows[serial % RING_CAPACITY]
    return bool(row["close"] >= close_time - candidates.window_s)
