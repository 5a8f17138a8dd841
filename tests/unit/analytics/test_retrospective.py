"""Interpolation of a device's presence, and smoothing of presence rates."""

from collections import Counter

import numpy as np
import pytest

from probetrack.analytics.retrospective import PresenceInterpolator, smooth_presence_rates
from probetrack.common.records import POSITION


@pytest.mark.parametrize("chunk_count", [1, 2, 10])
def test_presence_spans_short_silences_for_any_chunk_size(chunk_count):
    positions = np.zeros(7, POSITION)
    positions["time"] = 100, 200, 250, 1_300, 1_500, 2_600, 2_750
    positions["device"] = 1, 2, 3, 1, 2, 1, 1
    interpolator, seconds_by_window = PresenceInterpolator(), Counter()
    for chunk in np.array_split(positions, chunk_count):
        for window, seconds in zip(*interpolator.interpolate_presence(chunk), strict=True):
            seconds_by_window[window] += seconds
    expected = {0: 200, 300: 300, 600: 300, 900: 300, 1_200: 100, 2_400: 100, 2_700: 50}
    assert seconds_by_window == expected


def test_smoothing_reduces_noise_and_keeps_a_step():
    people = np.concatenate([np.zeros(12), np.tile([14.0, 16], 6)])
    smoothed = smooth_presence_rates(300 * np.arange(24), np.outer(people, [0, 1, 0]), people)
    np.testing.assert_allclose(smoothed[:12], 0, atol=0.01)
    np.testing.assert_allclose(smoothed[12:, 1], 15, atol=0.3)


def test_smoothing_does_not_cross_a_gap_in_the_recording():
    people = np.array([14.0, 16])
    rates = np.outer(people, [0, 1, 0])
    np.testing.assert_allclose(smooth_presence_rates(np.array([0, 86_400]), rates, people), rates)
