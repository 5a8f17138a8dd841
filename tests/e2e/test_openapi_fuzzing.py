"""No request that Schemathesis generates from the OpenAPI document, valid or not, gets a 5xx."""

import subprocess
import sys

import pytest

from tests.support.rooms import ROOM, make_room_walks, write_readings

# Destination routes connect to the URL in the request; the others delete the site or its token.
EXCLUDED_OPERATIONS = r"^(POST .*/destinations.*|DELETE /api/v1/(sites/{site}|tokens/.*))$"


@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(server, site_id, tmp_path):
    server.add_site(site_id, ROOM)
    server.run_command(
        "replay", write_readings(tmp_path / "in.csv", make_room_walks(1)), "--site", site_id
    )
    (tmp_path / "schemathesis.toml").write_text(f'[parameters]\n"path.site" = "{site_id}"\n')
    # A site's own admin, so that no other test's site can be touched.
    header = f"Authorization: Bearer {server.create_token('admin', site_id)}"
    options = "--checks not_a_server_error --phases coverage,fuzzing --max-examples 10 --seed 1"

    result = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
            *("--header", header, "--exclude-name-regex", EXCLUDED_OPERATIONS, *options.split()),
            *("--suppress-health-check", "all", "--request-timeout", "200", "--no-color"),
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert "passed" in result.stdout
