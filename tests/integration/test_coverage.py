"""The coverage estimate: the expected position error of a sniffer layout."""

import numpy as np
import pytest

from probetrack.common.errors import InputError
from probetrack.files.site_file import read_site
from probetrack.locate.coverage import RSSI_STD_DB, estimate_coverage
from probetrack.site.cells import build_cells
from probetrack.site.plan import Sniffer
from tests.support.rooms import ROOM, SNIFFER_POSITIONS_M, compute_room_rssi_dbm

GAIN_STD_DB = 6


def make_room_with_sniffers(positions_m):
    sniffers = [Sniffer(id=f"s{index}", x=x, y=y) for index, (x, y) in enumerate(positions_m)]
    return ROOM.model_copy(update={"sniffers": sniffers})


@pytest.mark.parametrize("sniffer_indexes", [[0, 2, 4], [0, 1, 2, 3, 4, 5]])
def test_the_estimate_matches_a_monte_carlo_reference(sniffer_indexes):
    # Independent reference: sample bursts, and locate each by its posterior mean on a grid.
    rng = np.random.default_rng(1)
    cells = np.array([(x, y) for x in np.arange(0.25, 20, 0.5) for y in np.arange(0.25, 15, 0.5)])
    expected_dbm = np.array([compute_room_rssi_dbm(*cell)[sniffer_indexes] for cell in cells])
    precision = np.linalg.inv(RSSI_STD_DB**2 * np.eye(len(sniffer_indexes)) + GAIN_STD_DB**2)
    errors_m = []
    for true_cell in rng.integers(len(cells), size=1_500):
        noise_db = rng.normal(0, RSSI_STD_DB, len(sniffer_indexes))
        measured_dbm = expected_dbm[true_cell] + noise_db + rng.normal(0, GAIN_STD_DB)
        residuals_db = measured_dbm - expected_dbm
        likelihoods = np.exp(-0.5 * (residuals_db @ precision * residuals_db).sum(axis=1))
        errors_m.append(np.linalg.norm(likelihoods @ cells / likelihoods.sum() - cells[true_cell]))

    coverage = estimate_coverage(
        make_room_with_sniffers([SNIFFER_POSITIONS_M[index] for index in sniffer_indexes]), "0"
    )

    assert coverage.mean_error_m == pytest.approx(np.mean(errors_m), rel=0.12)


def test_the_estimate_is_near_the_error_measured_in_a_real_office(shared):
    office = read_site(shared / "recordings/office/site.toml")
    measured_m = 2.74  # From single bursts, as shared/README.md gives it.

    assert estimate_coverage(office, "0").mean_error_m == pytest.approx(measured_m, rel=0.1)


def test_the_suggested_sniffer_covers_the_empty_side_and_gives_the_predicted_error():
    west_positions_m = [(1, 1), (1, 14), (4, 7)]

    before = estimate_coverage(make_room_with_sniffers(west_positions_m), "0")
    suggested_m = before.suggestion.x, before.suggestion.y
    after = estimate_coverage(make_room_with_sniffers([*west_positions_m, suggested_m]), "0")

    assert before.suggestion.x > 12
    assert after.mean_error_m == pytest.approx(before.suggestion.mean_error_m, abs=0.02)
    assert after.mean_error_m < 0.9 * before.mean_error_m


def test_without_sniffers_the_error_is_the_mean_distance_to_the_centre():
    cells = build_cells(ROOM)
    centre_distances_m = np.hypot(cells.x_m - 10, cells.y_m - 7.5)
    centre_error_m = np.average(centre_distances_m, weights=cells.prior * ~cells.outside)

    assert estimate_coverage(make_room_with_sniffers([]), "0").mean_error_m == pytest.approx(
        centre_error_m, abs=0.5
    )


def test_the_error_for_an_unknown_floor_names_it():
    with pytest.raises(InputError, match="no floor 'attic'"):
        estimate_coverage(ROOM, "attic")
