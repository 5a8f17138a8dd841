"""The public recordings, loaded for the benchmarks that compare methods."""

from functools import cache

from probetrack.calibration.fitting import fit_radio_model
from probetrack.evaluate.trials import Trial, run_trial
from probetrack.files.recordings import read_recording
from probetrack.files.site_file import read_site
from probetrack.files.survey_file import read_survey
from probetrack.files.truth_file import read_truth
from probetrack.radio.tracking_context import TrackingContext, build_tracking_context
from tests.support.shared_data import SHARED_DIRECTORY

RECORDINGS = SHARED_DIRECTORY / "recordings"


@cache
def build_surveyed_context(building: str) -> TrackingContext:
    site = read_site(RECORDINGS / building / "site.toml")
    return build_tracking_context(
        site, fit_radio_model(site, read_survey(RECORDINGS / building / "survey.csv", site))
    )


def evaluate_case(tracking_context: TrackingContext, method: str, case: str) -> Trial:
    """Run and score `method` on `case`, a recording name such as office/steady."""
    readings = read_recording([RECORDINGS / f"{case}.csv"], tracking_context.site).readings
    truth = read_truth(RECORDINGS / f"{case}.truth.csv", tracking_context.site, {})
    return run_trial(tracking_context, method, readings, truth)
