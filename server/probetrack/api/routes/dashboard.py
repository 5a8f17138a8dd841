"""Routes that only the dashboard uses."""

import gzip
from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response

from probetrack.api.auth import VIEWER, require_role
from probetrack.api.routes.session import Identity, read_session

router = APIRouter(prefix="/dashboard", include_in_schema=False)


@router.get("/identity")
def read_identity(request: Request) -> Identity | None:
    """Return the identity, or null if signed out: browsers would log a 401 as an error."""
    try:
        return read_session(require_role("viewer")(request))
    except HTTPException:
        return None


@router.get("/plotly.js", dependencies=[VIEWER])
def read_plotly() -> Response:
    headers = {"Content-Encoding": "gzip", "Cache-Control": "private, max-age=86400"}
    return Response(_compress_plotly(), media_type="text/javascript", headers=headers)


@cache
def _compress_plotly() -> bytes:
    return gzip.compress((files("plotly") / "package_data/plotly.min.js").read_bytes(), 3)
