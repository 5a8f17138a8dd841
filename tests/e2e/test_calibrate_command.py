from probetrack.files.model_file import read_model
from probetrack.files.site_file import write_site
from tests.support.calibration_scenarios import format_survey_csv, make_grid_survey
from tests.support.rooms import ROOM
from tests.support.servers import run_probetrack
from tests.support.shared_data import score_positions

SURVEY = make_grid_survey()


def test_self_calibration_meets_the_office_error_targets(shared, tmp_path):
    office, model, output_path = (
        shared / "recordings/office",
        tmp_path / "model",
        tmp_path / "out.csv",
    )
    site, readings = office / "site.toml", office / "steady.csv"

    run_probetrack("calibrate", site, "--unlabelled", readings, "--out", model)

    for options, max_error_m in (([], 1.75), (["--refine"], 1.30)):
        run_probetrack("track", site, readings, "--model", model, "--out", output_path, *options)
        assert score_positions(output_path, office / "steady.truth.csv")["mean_m"] <= max_error_m


def test_command_reports_held_out_error_and_rejects_an_invalid_survey(tmp_path):
    site, survey, output_path = tmp_path / "site.toml", tmp_path / "survey.csv", tmp_path / "model"
    write_site(site, ROOM)
    survey.write_text(format_survey_csv(SURVEY))
    valid_run = run_probetrack("calibrate", site, "--survey", survey, "--out", output_path)
    quality = read_model(output_path).quality

    survey.write_text(format_survey_csv(SURVEY._replace(x_m=SURVEY.x_m * 100)))
    invalid_run = run_probetrack(
        "calibrate", site, "--survey", survey, "--out", output_path, check=False
    )

    assert f"{quality.held_out_db} dB, and {quality.held_out_m} m" in valid_run.stderr
    assert invalid_run.returncode != 0
    assert f"{survey}: 48 of the 48 survey points lie more than 10 m outside" in invalid_run.stderr
    assert read_model(output_path).quality == quality
