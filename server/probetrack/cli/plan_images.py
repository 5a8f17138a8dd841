"""Transfer of plan images between a server and the directory of a site file."""

import hashlib
from pathlib import Path

from probetrack.cli.client import Client, format_site_path
from probetrack.common.logs import print_status
from probetrack.files.disk import write_atomically
from probetrack.files.plan_image import (
    MAX_IMAGE_BYTES,
    SUFFIXES_BY_MEDIA_TYPE,
    PlanImage,
    prepare_image,
)
from probetrack.site.plan import Site


def read_images(site: Site, directory: Path) -> dict[str, bytes]:
    """Read and validate every image, so that an invalid one fails before any upload."""
    images = {}
    for name in _list_image_names(site):
        path = directory / name
        if not path.is_file():
            print_status(f"{path} does not exist, so that plan image is not sent.")
            continue
        with path.open("rb") as file:
            images[name] = file.read(MAX_IMAGE_BYTES + 1)
        prepare_image(images[name], str(path))
    return images


def upload_images(client: Client, site_id: str, images: dict[str, bytes]) -> None:
    path = f"{format_site_path(site_id)}/plan-image"
    headers = {"Content-Type": "application/octet-stream"}
    for name, data in images.items():
        client.request("PUT", path, params={"name": name}, content=data, headers=headers)


def download_images(client: Client, site_id: str, site: Site, directory: Path) -> Site:
    """Write the images to `directory`, and return `site` with their file names."""
    site_path = format_site_path(site_id)
    stored_names = client.request_json("GET", f"{site_path}/plan-images")["items"]
    file_names = {}
    for name in _list_image_names(site):
        if name in stored_names:
            response = client.request("GET", f"{site_path}/plan-image", params={"name": name})
            image = PlanImage(response.content, response.headers["content-type"])
            path = _choose_image_path(directory, name, image)
            with write_atomically(path) as file:
                file.write(image.data)
            file_names[name] = path.name
    floors = [
        floor.model_copy(update={"plan_image": file_names[floor.plan_image]})
        if floor.plan_image in file_names
        else floor
        for floor in site.floors
    ]
    return site.model_copy(update={"floors": floors})


def _list_image_names(site: Site) -> list[str]:
    return sorted({floor.plan_image for floor in site.floors if floor.plan_image is not None})


def _choose_image_path(directory: Path, name: str, image: PlanImage) -> Path:
    """Return a path directly in `directory` that is unused or already contains `image`.

    Its suffix matches the image's media type.
    """
    requested_path, suffixes = Path(name), SUFFIXES_BY_MEDIA_TYPE[image.media_type]
    suffix = requested_path.suffix if requested_path.suffix.lower() in suffixes else suffixes[0]
    stem = requested_path.stem[:50] or "plan"
    path = directory / f"{stem}{suffix}"
    if path.exists() and not (path.is_file() and path.read_bytes() == image.data):
        return directory / f"{stem}-{hashlib.sha256(image.data).hexdigest()[:8]}{suffix}"
    return path
