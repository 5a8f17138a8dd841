import numpy as np
import pytest

from probetrack.simulate.probe_profiles import ADDRESS_GAPS_S, PROBE_PROFILES, QUANTILES, SCAN_GAP_S
from probetrack.simulate.radios import PERSON, RadioKind, create_radios, generate_phone_probes
from tests.support.phones import CHANNEL_1_MHZ, read_phones


def get_statistics(profile):
    return (
        profile.addresses_per_scan,
        profile.probes_per_address,
        profile.cross_address_continuity,
        profile.same_address_continuity,
        profile.off_channel_fraction,
    )


def measure_profile(probes, signal_db):
    """Return the gaps between scans, those between a scan's addresses, and the statistics."""
    gaps_s, changes = np.diff(probes["time"]), probes["device"][1:] != probes["device"][:-1]
    new_scan = gaps_s > SCAN_GAP_S
    segment_count, steps = 1 + np.sum(new_scan | changes), np.diff(probes["sequence"]) % 4096
    continues = (steps > 0) & (steps <= 64)
    statistics = (
        segment_count / (1 + new_scan.sum()),
        len(probes) / segment_count,
        continues[changes].sum() / max(changes.sum(), 1),
        continues[~new_scan & ~changes].mean(),
        np.mean(signal_db < np.quantile(signal_db, 0.9) - 20),
    )
    # A longer gap is a break in the recording.
    return gaps_s[new_scan & (gaps_s < 1_000)], gaps_s[changes & ~new_scan], statistics


def test_profiles_match_the_real_phones(shared):
    phones, address_gaps_s = read_phones(), []
    assert phones.keys() == PROBE_PROFILES.keys()

    for name, readings in phones.items():
        readings, profile = readings[readings["frequency"] == CHANNEL_1_MHZ], PROBE_PROFILES[name]
        scan_gaps_s, within_s, statistics = measure_profile(readings, readings["rssi"])
        address_gaps_s += within_s.tolist()
        assert np.quantile(scan_gaps_s, QUANTILES) == pytest.approx(profile.scan_gaps_s, abs=0.5), (
            name
        )
        assert statistics == pytest.approx(get_statistics(profile), abs=0.011), name

    actual = np.quantile(address_gaps_s, QUANTILES)
    assert actual == pytest.approx(ADDRESS_GAPS_S, abs=0.001)


def test_simulated_phones_reproduce_the_profiles():
    rng, people = np.random.default_rng(4), np.zeros(150, PERSON)
    people["leave"] = 20_000
    phones = create_radios(people, RadioKind.RANDOMIZING, rng)
    phones["radio"] = range(len(phones))

    probes = generate_phone_probes(phones, rng)

    probes_by_phone = np.split(probes, np.flatnonzero(np.diff(probes["radio"])) + 1)
    assert len(probes_by_phone) == len(phones)
    expected = np.array(
        [(profile.scan_gaps_s[3], *get_statistics(profile)) for profile in PROBE_PROFILES.values()]
    )
    matched = set()
    for own_probes in probes_by_phone:
        own_probes = own_probes[np.argsort(own_probes["time"], kind="stable")]
        scan_gaps_s, _, statistics = measure_profile(own_probes, own_probes["gain_db"])
        relative_errors = np.abs((np.median(scan_gaps_s), *statistics) - expected) / np.maximum(
            expected, 0.5
        )
        assert relative_errors.max(axis=1).min() < 0.4
        matched.add(relative_errors.max(axis=1).argmin())
    assert len(matched) == len(expected)
