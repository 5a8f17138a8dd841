import pytest

from tests.support.evaluation import MARKUP, parse_score_table, write_evaluation_inputs
from tests.support.rooms import START_TIME_S
from tests.support.servers import run_probetrack
from tests.support.shared_data import score_positions


def test_table_matches_track_output_scored_by_the_public_scorer(shared, tmp_path):
    office, output_path = shared / "recordings/office", tmp_path / "out.csv"
    files, truth = (office / "site.toml", office / "phones.csv"), office / "phones.truth.csv"

    table = parse_score_table(run_probetrack("evaluate", *files, truth))

    assert list(table) == ["ukf", "refined"]
    for name, options in (("ukf", ()), ("refined", ("--refine",))):
        run_probetrack("track", *files, *options, "--out", output_path)
        metrics = [
            float(text.removesuffix("%")) / (100 if "%" in text else 1) for text in table[name][:6]
        ]
        assert metrics == pytest.approx(list(score_positions(output_path, truth).values()))


@pytest.mark.parametrize(
    ("truth", "method", "message"),
    [
        ("", "simplex", "truth.csv: the truth has no rows"),
        (f"{START_TIME_S},other,1,1,<i>up</i>", "simplex", "truth.csv: none of its devices is in"),
        (f"5,{MARKUP},1,1,<i>up</i>", "simplex", "check the clocks"),
        (f"{START_TIME_S},a,1,1,roof", "simplex", "truth.csv, line 2: floor 'roof'"),
        (None, "magic", "there is no method 'magic'; choose one of ukf"),
        (None, "nearest", "needs survey fingerprints"),
    ],
)
def test_invalid_input_is_reported(tmp_path, truth, method, message):
    site_path, readings_path, truth_path = write_evaluation_inputs(tmp_path)
    if truth is not None:
        truth_path.write_text(f"time,device,x,y,floor\n{truth}")

    result = run_probetrack(
        "evaluate", site_path, readings_path, truth_path, "--method", method, check=False
    )

    assert result.returncode != 0
    assert message in result.stderr
