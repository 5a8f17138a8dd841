"""Radio models: calibrate, list the versions, select one, and read the warnings."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel

from probetrack.api.auth import ADMIN
from probetrack.api.dependencies import SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.privacy_policy import CurrentPolicy
from probetrack.api.responses import Page
from probetrack.application.calibration import calibrate_site, list_active_warnings, select_model
from probetrack.site.strict_model import Name, StrictModel
from probetrack.store import calibration, sites

MAX_VERSION = 2**31 - 2
PAGE_SIZE = 200

router = APIRouter(prefix=SITE_PREFIX, tags=["calibration"])

VersionNumber = Annotated[int, Path(ge=0, le=MAX_VERSION, description="0 is the default model")]


class Version(BaseModel):
    version: int = 0
    origin: str = "usual"
    created: float | None = None
    strategy: str = "empirical"
    in_use: bool
    held_out_db: float | None = None
    held_out_m: float | None = None
    notes: list[str] = []


class Request(StrictModel):
    strategy: Name = "auto"


class Calibrated(BaseModel):
    model: Version
    before_db: float | None
    before_m: float | None
    after_db: float | None
    after_m: float | None


class SnifferWarning(BaseModel):
    sniffer: str
    message: str


class State(BaseModel):
    model_version: int
    checked: float | None
    outcome: str | None
    warnings: list[SnifferWarning]


@router.post("/calibrate", dependencies=[ADMIN], name="calibrate")
def calibrate_model(
    backend: CurrentBackend, site: CurrentSite, request: Request | None = None
) -> Calibrated:
    """Fit a model to the survey, or to the last day's traffic if there is none, and use it.

    If the plan changes during the fit, the status is 409 and nothing is stored.
    """
    result, summary = calibrate_site(backend, site, (request or Request()).strategy)
    return Calibrated(
        model=Version(in_use=True, **summary),
        before_db=result.previous_error_db,
        before_m=result.previous_error_m,
        after_db=result.model.quality.held_out_db,
        after_m=result.model.quality.held_out_m,
    )


@router.get("/models", dependencies=[ADMIN])
def list_models(
    backend: CurrentBackend,
    site: CurrentSite,
    cursor: Annotated[int, Query(ge=0, le=MAX_VERSION)] = MAX_VERSION,
) -> Page[Version]:
    """The site's models, newest first."""
    with backend.database.connect() as connection:
        rows = calibration.list_versions(connection, site.key, cursor, PAGE_SIZE)
    items = [Version(in_use=row["version"] == site.model_version, **row) for row in rows]
    if len(items) == PAGE_SIZE:
        return Page(items=items, next=str(items[-1].version))
    return Page(items=[*items, Version(in_use=site.model_version == 0)])


@router.get("/models/{version}", dependencies=[ADMIN])
def download_model(backend: CurrentBackend, site: CurrentSite, version: VersionNumber) -> Response:
    """A model file, as `--model` takes it."""
    with backend.database.connect() as connection:
        model = sites.load_model(connection, site.key, version)
    headers = {"Content-Disposition": f'attachment; filename="model-{version}.json"'}
    return Response(model.model_dump_json(), media_type="application/json", headers=headers)


@router.post("/models/{version}/use", dependencies=[ADMIN])
def use_model(backend: CurrentBackend, site: CurrentSite, version: VersionNumber) -> Version:
    """Revert to a model. Self-calibration replaces only the newest model, so this one stays."""
    return Version(in_use=True, **select_model(backend, site, version) or {})


@router.get("/calibration")
def read_state(policy: CurrentPolicy, backend: CurrentBackend, site: CurrentSite) -> State:
    """What calibration last found, with the sniffers that seem to have moved."""
    with backend.database.connect() as connection:
        check = calibration.load_check(connection, site.key)
    return State(
        model_version=site.model_version,
        checked=check.checked if check else None,
        # The outcome can contain an exact count of bursts.
        outcome=check.outcome if check and policy.shows_exact_values else None,
        warnings=[
            SnifferWarning.model_validate(warning)
            for warning in list_active_warnings(site.plan, check)
        ],
    )
