import subprocess
import sys

from probetrack.files.site_file import write_site
from tests.support.rooms import ROOM, make_room_walks, write_readings
from tests.support.servers import build_environment


def test_positions_are_independent_of_thread_count_and_kernel_cache(surveyed, tmp_path):
    site_path, model_path = tmp_path / "site.toml", tmp_path / "model.json"
    output_path = tmp_path / "out.csv"
    write_site(site_path, ROOM)
    model_path.write_text(surveyed.model.model_dump_json())
    readings_path = write_readings(
        tmp_path / "in.csv", make_room_walks(3, device_count=20, duration_s=120)
    )
    command = [sys.executable, "-m", "probetrack", "track", site_path, readings_path]
    command += ["--out", output_path, "--model", model_path, "--method", "particle"]

    def run_track_command(thread_count):
        environment = build_environment(
            XDG_CACHE_HOME=str(tmp_path), OPENBLAS_NUM_THREADS=str(thread_count)
        )
        subprocess.run(command, env=environment, check=True)
        return output_path.read_text().splitlines()

    # The first run compiles the kernels, and the second loads them from the cache.
    compiled_rows = run_track_command(thread_count=1)
    cached_rows = run_track_command(thread_count=2)

    assert len(compiled_rows) > 1_000
    assert compiled_rows == cached_rows
