"""Accuracy of the default settings on the public recordings, through the CLI commands."""

import csv

import pytest
from typer.testing import CliRunner

from probetrack.cli.commands import calibrate, track
from tests.support.shared_data import score_positions

# The maximum mean error of the live positions and, where given, of the refined ones.
MAX_MEAN_ERRORS_M = {
    "office/steady": (1.50, 0.92),
    "office/brisk": (2.10, 1.00),
    "office/phones": (2.80, 1.80),
    "office/still": (2.25, 1.95),
    "office/single": (2.75,),
    "mall/walks": (6.00, 5.40),
    "mall/single": (7.50,),
}


def invoke_command(command, *arguments):
    result = CliRunner().invoke(command.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(scope="module")
def model_directory(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name in ("office", "mall"):
        site, survey = (shared / "recordings" / name / file for file in ("site.toml", "survey.csv"))
        invoke_command(calibrate, site, "--survey", survey, "--out", directory / name)
    return directory


@pytest.mark.parametrize("case", MAX_MEAN_ERRORS_M)
def test_errors_and_radii_on_the_public_recordings(shared, model_directory, tmp_path, case):
    stem, output_path = shared / "recordings" / case, tmp_path / "positions.csv"
    inputs = (
        stem.with_name("site.toml"),
        f"{stem}.csv",
        "--model",
        model_directory / stem.parent.name,
    )
    for max_mean_error_m, options in zip(MAX_MEAN_ERRORS_M[case], ([], ["--refine"]), strict=False):
        invoke_command(track, *inputs, *options, "--out", output_path)
        result = score_positions(output_path, f"{stem}.truth.csv")
        assert result["mean_m"] <= max_mean_error_m
        assert 0.82 <= result["within_accuracy"] <= 0.96
        assert result["right_floor"] >= (0.98 if case == "mall/single" else 0.99)
        if stem.name in ("steady", "brisk") and not options:
            methods = [
                row["method"] for row in csv.DictReader(output_path.read_text().splitlines())
            ]
            assert methods.count("ukf") >= 0.8 * len(methods)
