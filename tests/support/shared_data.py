"""Paths to the public recordings, and their scoring script."""

import json
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
SHARED_DIRECTORY = REPOSITORY_ROOT.parent / "shared"


def score_positions(positions_path, truth_path):
    """Return the metrics that shared/score.py computes for a positions file and a truth file."""
    return json.loads(
        subprocess.check_output(
            [sys.executable, SHARED_DIRECTORY / "score.py", positions_path, truth_path]
        )
    )
