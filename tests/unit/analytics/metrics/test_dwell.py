import numpy as np
import pytest

from probetrack.analytics.metrics.dwell import (
    DWELL_BIN_COUNT,
    PERCENTILES,
    compute_dwell_bins,
    compute_percentiles,
)


def test_percentiles_from_bins_are_close_to_the_exact_ones():
    seconds = np.random.default_rng(4).lognormal(6, 1, 5_000)
    actual = compute_percentiles(
        np.stack(
            [
                np.bincount(compute_dwell_bins(seconds), minlength=DWELL_BIN_COUNT),
                np.zeros(DWELL_BIN_COUNT),
            ]
        )
    )
    for name, fraction in PERCENTILES.items():
        assert actual[name][0] == pytest.approx(np.quantile(seconds, fraction), rel=0.02)
        assert np.isnan(actual[name][1])
