import pytest

from probetrack.common.errors import InputError
from probetrack.files.head_counts import read_head_counts


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("1708005600;-2", "line 2: people '-2' is not from 0"),
        ("1708005600;1,400", "line 2: people '1,400' is ambiguous"),
        ("1708005600;12,5\n1708005900;1.400", "line 3: people '1.400' is ambiguous"),
        ("12.30;2", "has no date"),
        ("02/06/2026 12:00;2", "is an ambiguous date"),
        ("", "no head counts"),
    ],
)
def test_an_invalid_or_ambiguous_head_count_is_rejected(tmp_path, rows, expected_message):
    (path := tmp_path / "given.csv").write_text(f"time;people\n{rows}\n")
    with pytest.raises(InputError, match=expected_message):
        read_head_counts(path, "UTC", [])


@pytest.mark.parametrize(
    "time_text",
    [
        "46175.5",
        "2026/06/02 12:00",
        "2 Jun 2026 12:00",
        "June 2nd, 2026 12:00 PM",
        "Tue Jun  2 12:00:00 2026",
    ],
)
def test_a_head_count_time_is_local_in_every_format(tmp_path, time_text):
    (path := tmp_path / "given.csv").write_text(f"Timestamp;Head count\n{time_text};7\n")

    counts = read_head_counts(path, "Europe/Paris", [])

    assert counts.select("time", "people").rows() == [(1780394400, 7)]
