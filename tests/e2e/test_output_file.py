"""Commands replace their output file atomically."""

from probetrack.files.site_file import write_site
from tests.support.rooms import ROOM, make_room_walks, write_readings
from tests.support.servers import run_probetrack


def test_failed_command_preserves_the_existing_output_file(tmp_path):
    site_path, output_path = tmp_path / "site.toml", tmp_path / "out.csv"
    write_site(site_path, ROOM)
    readings_path = write_readings(tmp_path / "in.csv", make_room_walks(1, duration_s=3))
    readings_path.write_text(readings_path.read_text() + "noon,s0,a,-50\n")
    output_path.write_text("earlier")

    result = run_probetrack("track", site_path, readings_path, "--out", output_path, check=False)

    assert result.returncode == 1
    assert "in.csv, line" in result.stderr
    assert output_path.read_text() == "earlier"
