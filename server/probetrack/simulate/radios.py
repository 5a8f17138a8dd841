"""Simulated phones, tags and fixtures, and the probe requests that they transmit."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probetrack.common.records import Bools, Floats, Ints
from probetrack.simulate.groups import (
    compute_group_cumsum,
    expand_group_indexes,
    find_last_flagged,
    is_group_start,
)
from probetrack.simulate.probe_profiles import (
    ADDRESS_GAPS_S,
    PROBE_GAP_S,
    PROBE_PROFILES,
    QUANTILES,
    SEQUENCE_STEP_RANGE,
    ProbeProfile,
)

# Assumptions, which the eleven phones' captures cannot measure.
PHONE_COUNT_PROBABILITIES = (0.15, 0.75, 0.10)  # of carrying 0, 1 and 2 phones
STEADY_ADDRESS_PROBABILITY = 0.1
GAIN_STD_DB = 5.0
OFF_CHANNEL_LOSS_DB = (25.0, 45.0)
# Each measured signature stands for a family of models, whose popularity follows Zipf's law.
MODEL_COUNT, MODEL_EXPONENT = 64, 2.0
# The standard deviation of a phone's offset from its owner, drawn for each scan.
OFFSET_STD_M = 0.1

_LOCAL_BIT, _GROUP_BIT = 0x02 << 40, 0x01 << 40
_GAPS_S = np.array([profile.scan_gaps_s for profile in PROBE_PROFILES.values()], float)
_MEAN_GAPS_S = np.trapezoid(_GAPS_S, QUANTILES)
# The scalar fields of each profile: all but the first, `scan_gaps_s`.
_PROFILES = np.array(
    [profile[1:] for profile in PROBE_PROFILES.values()],
    [(name, float) for name in ProbeProfile._fields[1:]],
)


class RadioKind(IntEnum):
    RANDOMIZING = 0  # a phone that changes its address
    STEADY = 1  # a phone that keeps it
    TAG = 2
    FIXTURE = 3
    STAFF = 4  # a staff member's phone, which keeps its address
    ASSET = 5  # a tag on something that is moved a few times a day
    EQUIPMENT = 6  # a fixture that is switched on each morning
    ROTATOR = 7  # a stationary device with a new random address for every probe


RADIO = np.dtype(
    [
        ("radio", "<i8"),
        ("person", "<i8"),  # fixtures have numbers too
        ("arrive", "<f8"),
        ("leave", "<f8"),
        ("address", "<i8"),  # unused by a RANDOMIZING phone
        ("interval_s", "<f8"),  # of a tag or fixture
        ("gain_db", "<f4"),
        ("model", "<i2"),
        ("kind", "u1"),
    ],
    align=True,
)

PERSON = np.dtype(
    [("person", "<i8"), ("arrive", "<f8"), ("leave", "<f8"), ("phones", "u1"), ("outside", "?")],
    align=True,
)

# A transmitted probe request: the ground truth for readings.
PROBE = np.dtype(
    [
        ("time", "<f8"),
        ("device", "<i8"),  # the six bytes of its address
        ("radio", "<i8"),
        ("person", "<i8"),
        ("x", "<f8"),
        ("y", "<f8"),
        ("facing", "<f4"),
        ("gain_db", "<f4"),
        ("signature", "<u4"),
        ("sequence", "<i2"),
        ("floor", "<i2"),
        ("kind", "u1"),
        ("randomized", "?"),
        ("outside", "?"),
    ],
    align=True,
)


type PersonArray = NDArray[Any]
type RadioArray = NDArray[Any]
type ProbeArray = NDArray[Any]


def create_radios(people: PersonArray, kind: RadioKind, rng: np.random.Generator) -> RadioArray:
    """Return one radio for each of `people`. The caller sets the `radio` ids."""
    count = len(people)
    radios = np.zeros(count, RADIO)
    for name in ("person", "arrive", "leave"):
        radios[name] = people[name]
    radios["kind"], radios["gain_db"] = kind, rng.normal(0, GAIN_STD_DB, count)
    radios["model"] = rng.zipf(MODEL_EXPONENT, count) % MODEL_COUNT
    radios["address"] = generate_addresses(np.zeros(count, bool), rng)
    return radios


def create_phones(people: PersonArray, rng: np.random.Generator) -> RadioArray:
    phone_counts = rng.choice(
        len(PHONE_COUNT_PROBABILITIES), len(people), p=PHONE_COUNT_PROBABILITIES
    )
    phones = create_radios(people.repeat(phone_counts), RadioKind.RANDOMIZING, rng)
    phones["kind"][rng.random(len(phones)) < STEADY_ADDRESS_PROBABILITY] = RadioKind.STEADY
    # Half of the persistent addresses are locally administered, and so look randomised.
    phones["address"] = generate_addresses(rng.random(len(phones)) < 0.5, rng)
    return phones


def generate_phone_probes(phones: RadioArray, rng: np.random.Generator) -> ProbeArray:
    """Return every probe of `phones` during their visits, each phone with a random profile.

    `x` and `y` hold only the phone's offset from its owner.
    """
    profile_indexes = rng.integers(len(_PROFILES), size=len(phones))
    scan_phone, scan_time = _sample_scan_times(phones, profile_indexes, rng)
    # A segment is the part of a scan that uses one address.
    mean_addresses = _PROFILES["addresses_per_scan"][profile_indexes[scan_phone]]
    segment_scan = expand_group_indexes(rng.geometric(1 / mean_addresses))
    mean_probes = _PROFILES["probes_per_address"][profile_indexes[scan_phone[segment_scan]]]
    segment = expand_group_indexes(1 + rng.poisson(mean_probes - 1))
    scan, probe_count, starts_segment = segment_scan[segment], len(segment), is_group_start(segment)
    phone = phones.take(scan_phone[scan])
    profile = _PROFILES.take(profile_indexes[scan_phone[scan]])
    is_randomizing = phone["kind"] == RadioKind.RANDOMIZING

    address_gap_s = np.interp(rng.random(probe_count), QUANTILES, ADDRESS_GAPS_S)
    gap_s = np.where(
        starts_segment, address_gap_s, PROBE_GAP_S * rng.uniform(0.5, 1.5, probe_count)
    )
    sampled_addresses = generate_addresses(np.ones(probe_count, bool), rng)
    random_address = sampled_addresses[find_last_flagged(starts_segment)]
    probes = _build_probes(
        phone,
        scan_time[scan] + compute_group_cumsum(gap_s, scan),
        np.where(is_randomizing, random_address, phone["address"]),
    )
    continuity = np.where(is_randomizing, profile["cross_address_continuity"], 1)
    resets_sequence = rng.random(probe_count) >= np.where(
        starts_segment, continuity, profile["same_address_continuity"]
    )
    steps = np.where(
        is_group_start(scan),
        rng.integers(*SEQUENCE_STEP_RANGE, probe_count),
        rng.integers(1, 3, probe_count),
    )
    resets_sequence |= is_group_start(scan_phone[scan])
    probes["sequence"] = (
        np.cumsum(np.where(resets_sequence, rng.integers(4096, size=probe_count), steps)) % 4096
    )
    uses_alternate = rng.random(len(scan_time))[scan] < profile["alternate_signature_fraction"]
    family = np.where(uses_alternate, profile["alternate_signature"], profile["signature"])
    probes["signature"] = _hash_signatures(family.astype(int), phone["model"])
    off_channel = rng.random(probe_count) < profile["off_channel_fraction"]
    probes["gain_db"] -= off_channel * rng.uniform(*OFF_CHANNEL_LOSS_DB, probe_count)
    probes["x"], probes["y"] = rng.normal(0, OFFSET_STD_M, (2, len(scan_time)))[:, scan]
    return probes.compress(probes["time"] < phone["leave"])


def generate_beacon_probes(
    beacons: RadioArray, start: float, end: float, rng: np.random.Generator
) -> ProbeArray:
    """Return the periodic probes of tags and fixtures from `start` to `end`."""
    first, stop = (
        np.ceil((times_s.clip(start, end) - beacons["arrive"]) / beacons["interval_s"]).astype(int)
        for times_s in (beacons["arrive"], beacons["leave"])
    )
    beacon_indexes = expand_group_indexes(stop - first)
    beacon = beacons.take(beacon_indexes)
    tick = (
        first[beacon_indexes]
        + np.arange(len(beacon_indexes))
        - find_last_flagged(is_group_start(beacon_indexes))
    )
    times = beacon["arrive"] + (tick + rng.uniform(0, 0.1, len(tick))) * beacon["interval_s"]
    probes = _build_probes(beacon, times, beacon["address"])
    probes["sequence"] = (beacon["address"] + tick) % 4096
    probes["signature"] = _hash_signatures(100 + beacon["kind"].astype(int), beacon["model"])
    probes["x"], probes["y"] = rng.normal(0, OFFSET_STD_M, (2, len(tick))) * (
        beacon["kind"] == RadioKind.TAG
    )
    return probes.compress(probes["time"] < beacon["leave"])


def _sample_scan_times(
    phones: RadioArray, profile_indexes: Ints, rng: np.random.Generator
) -> tuple[Ints, Floats]:
    """Return each scan's phone and time."""
    # Start scanning well before the visit, so that scan times are independent of the arrival.
    start_times = phones["arrive"] - rng.uniform(1, 2, len(phones)) * _GAPS_S[profile_indexes, -1]
    durations_s = phones["leave"] - start_times
    scan_counts = (1.5 * durations_s / _MEAN_GAPS_S[profile_indexes]).astype(int) + 8
    phone = expand_group_indexes(scan_counts)
    # Inverse transform sampling. Profile i occupies [2i, 2i + 1] of one interpolation axis.
    axis = np.add.outer(2 * np.arange(len(_GAPS_S)), QUANTILES).ravel()
    gaps_s = np.interp(2 * profile_indexes[phone] + rng.random(len(phone)), axis, _GAPS_S.ravel())
    times = start_times[phone] + compute_group_cumsum(gaps_s, phone)
    is_during_visit = (times >= phones["arrive"][phone]) & (times < phones["leave"][phone])
    return phone[is_during_visit], times[is_during_visit]


def _build_probes(radios: RadioArray, times: Floats, addresses: Ints) -> ProbeArray:
    probes = np.zeros(len(radios), PROBE)
    for name in ("radio", "person", "gain_db", "kind"):
        probes[name] = radios[name]
    # Whole microseconds, as in a capture file.
    probes["time"], probes["device"] = times.round(6), addresses
    probes["randomized"] = addresses & _LOCAL_BIT != 0
    return probes


def generate_addresses(is_local: Bools, rng: np.random.Generator) -> Ints:
    bits = rng.integers(2**48, size=len(is_local)) & ~(_LOCAL_BIT | _GROUP_BIT)
    return np.where(is_local, bits | _LOCAL_BIT, bits)


def _hash_signatures(family: Ints, model: Ints) -> Ints:
    """Return a 32-bit multiplicative hash of each (`family`, `model`) pair."""
    return (family * MODEL_COUNT + model) * 0x9E3779B1 % 2**32
