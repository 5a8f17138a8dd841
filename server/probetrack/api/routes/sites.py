"""Sites and their plans."""

from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import BaseModel, Field

from probetrack.api.auth import ADMIN, VIEWER, Viewer
from probetrack.api.dependencies import API_PREFIX, SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.responses import Page
from probetrack.application.sites import apply_site_change, purge_site
from probetrack.radio.model import RadioModel
from probetrack.site.plan import Site
from probetrack.site.strict_model import SITE_ID_PATTERN
from probetrack.store import sites

router = APIRouter(tags=["sites"])


class SiteSummary(BaseModel):
    id: str
    name: str


class SiteState(BaseModel):
    id: str
    revision: int
    model_version: int
    plan: Site


class SiteChange(BaseModel):
    plan: Site
    model: RadioModel | None = Field(default=None, description="Omit to keep the model in use")
    revision: int | None = Field(
        default=None, description="The revision that was edited, or 0 to create; else 409"
    )


@router.get(f"{API_PREFIX}/sites")
def list_sites(backend: CurrentBackend, token: Viewer) -> Page[SiteSummary]:
    with backend.database.connect() as connection:
        visible = [site for site in sites.list_sites(connection) if token.site in (None, site.id)]
    return Page(items=[SiteSummary(id=site.id, name=site.plan.name) for site in visible])


@router.get(SITE_PREFIX, dependencies=[VIEWER])
def read_site(site: CurrentSite) -> SiteState:
    return SiteState.model_validate(site, from_attributes=True)


@router.put(SITE_PREFIX, dependencies=[ADMIN])
def save_site(
    backend: CurrentBackend, site: Annotated[str, Path(pattern=SITE_ID_PATTERN)], change: SiteChange
) -> SiteState:
    """Create or replace a site. The tracker applies the change with no restart.

    A zone that becomes private, or a private zone that grows, has its earlier positions erased.
    """
    return read_site(apply_site_change(backend, site, change.plan, change.model, change.revision))


@router.delete(SITE_PREFIX, dependencies=[ADMIN], status_code=204)
def delete_site(backend: CurrentBackend, site: CurrentSite) -> None:
    """Delete a site and everything stored for it."""
    purge_site(backend, site)
