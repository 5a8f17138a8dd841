import numpy as np

from probetrack.demo.museum import build_live_scenario, build_museum


def test_live_scenario_has_many_people_at_any_start_time():
    for now in 1_800_000_000 + np.arange(0, 365 * 86_400, 7.3 * 86_400):
        assert build_live_scenario(build_museum(now), now, now + 40_000).people > 50
