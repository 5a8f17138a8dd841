"""Tracking error with 2.5% of the office's survey, compared with the full survey."""

import numpy as np

from benchmarks import report
from benchmarks.recorded import RECORDINGS, evaluate_case
from probetrack.calibration.fitting import fit_radio_model
from probetrack.files.site_file import read_site
from probetrack.files.survey_file import read_survey
from probetrack.radio.model import RadioModel
from probetrack.radio.survey import Survey
from probetrack.radio.tracking_context import build_tracking_context

POINT_STRIDE, READING_FRACTION = 4, 0.1


def main() -> None:
    site = read_site(RECORDINGS / "office/site.toml")
    survey = read_survey(RECORDINGS / "office/survey.csv", site)
    point_of_reading = np.unique(
        np.column_stack([survey.x_m, survey.y_m]), axis=0, return_inverse=True
    )[1]

    def measure_error_m(model: RadioModel) -> float:
        return evaluate_case(
            build_tracking_context(site, model), "ukf", "office/steady"
        ).score.mean_m

    full_m, errors_m = measure_error_m(fit_radio_model(site, survey)), []
    for point_offset in range(POINT_STRIDE):
        is_sampled = (
            np.random.default_rng(point_offset).random(len(point_of_reading)) < READING_FRACTION
        )
        keep_mask = is_sampled & (point_of_reading % POINT_STRIDE == point_offset)
        sparse_survey, unlabelled = (
            Survey(*(column[keep_mask] for column in survey)),
            survey.readings[~keep_mask],
        )
        variants = (None, "auto"), (unlabelled, "auto"), (unlabelled, "densify")
        errors_m.append(
            [
                measure_error_m(fit_radio_model(site, sparse_survey, *variant))
                for variant in variants
            ]
        )
    names = (
        "Sparse survey only",
        "With the other readings unlabelled, `auto`",
        "With the other readings unlabelled, `densify`",
    )
    report.publish_section(
        "sparse_survey",
        "Sparse survey",
        "Live error of `ukf` on office/steady, in metres. The sparse survey has 10% of the"
        " readings at every fourth point, or 2.5% of the data. Each of the four subsets of points"
        f" is evaluated. The full survey gives {full_m:.2f} m.",
        report.format_table(
            ["Calibration", "Mean", "Relative to the full survey", "By subset"],
            [
                [
                    name,
                    f"{variant_errors_m.mean():.2f}",
                    f"{variant_errors_m.mean() / full_m - 1:+.0%}",
                    ", ".join(f"{value_m:.2f}" for value_m in variant_errors_m),
                ]
                for name, variant_errors_m in zip(names, np.transpose(errors_m), strict=True)
            ],
        ),
    )


if __name__ == "__main__":
    main()
