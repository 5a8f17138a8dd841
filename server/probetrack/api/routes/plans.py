"""Routes for the site editor: plan images, site files and coverage."""

import hashlib
import threading
from typing import Annotated

from fastapi import APIRouter, Body, Header, Query, Response
from pydantic import BaseModel

from probetrack.api.auth import ADMIN, VIEWER
from probetrack.api.dependencies import API_PREFIX, SITE_PREFIX, CurrentBackend, CurrentSite
from probetrack.api.responses import Page
from probetrack.files.plan_image import SUFFIXES_BY_MEDIA_TYPE, prepare_image
from probetrack.files.site_file import format_site_toml, parse_site_toml
from probetrack.locate.coverage import Coverage, estimate_coverage
from probetrack.site.plan import Site
from probetrack.site.strict_model import Name, Text
from probetrack.store import plan_images

router = APIRouter(tags=["plans"])

Upload = Annotated[bytes, Body(media_type="application/octet-stream")]
ImageName = Annotated[Text, Query(description="What a floor's `plan_image` calls it")]
# One image can take 700 MB to decode, so only one is decoded at a time.
_decode_lock = threading.Lock()


class Draft(BaseModel):
    plan: Site
    floor: Name


@router.get(f"{SITE_PREFIX}/plan-images", dependencies=[VIEWER])
def list_plan_images(backend: CurrentBackend, site: CurrentSite) -> Page[str]:
    with backend.database.connect() as connection:
        return Page(items=plan_images.list_image_names(connection, site.key))


@router.get(
    f"{SITE_PREFIX}/plan-image",
    dependencies=[VIEWER],
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in SUFFIXES_BY_MEDIA_TYPE}}},
)
def read_plan_image(
    backend: CurrentBackend,
    site: CurrentSite,
    name: ImageName,
    if_none_match: Annotated[str, Header(include_in_schema=False)] = "",
) -> Response:
    with backend.database.connect() as connection:
        image = plan_images.load_image(connection, site.key, name)
    headers = {"ETag": f'"{hashlib.sha256(image.data).hexdigest()}"'}
    if if_none_match == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(image.data, media_type=image.media_type, headers=headers)


@router.put(f"{SITE_PREFIX}/plan-image", dependencies=[ADMIN], status_code=204)
def save_plan_image(
    backend: CurrentBackend, site: CurrentSite, name: ImageName, file: Upload
) -> None:
    """Store a PNG, a JPEG or the first page of a PDF."""
    with _decode_lock:
        image = prepare_image(file, name)
    with backend.database.begin() as connection:
        plan_images.save_image(connection, site, name, image)


@router.get(
    f"{SITE_PREFIX}/site-file",
    dependencies=[VIEWER],
    response_class=Response,
    responses={200: {"content": {"application/toml": {}}}},
)
def export_site_file(site: CurrentSite) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{site.id}.toml"'}
    return Response(format_site_toml(site.plan), media_type="application/toml", headers=headers)


@router.post(f"{API_PREFIX}/site-file", dependencies=[ADMIN])
def parse_site_file(file: Upload, name: Text = "the site file") -> Site:
    """Check a site file and return it as a plan. Nothing is saved."""
    return parse_site_toml(file, name)


@router.post(f"{API_PREFIX}/coverage", dependencies=[ADMIN])
def read_coverage(draft: Draft) -> Coverage:
    """The error to expect from one burst on a floor of any plan. Nothing is saved."""
    return estimate_coverage(draft.plan, draft.floor)
