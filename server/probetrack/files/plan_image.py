"""Validate floor plan images, and re-encode them so that only their pixels are stored."""

import io
import subprocess
import sys
from typing import NamedTuple

from PIL import Image, ImageOps, UnidentifiedImageError

from probetrack.common.errors import InputError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_PIXELS = 80_000_000
MAX_INPUT_SIDE_PX = 65_535
# Larger images are scaled down: this is the largest that a mobile browser renders smoothly.
MAX_SIDE_PX = 4_096
PDF_TIMEOUT_S = 30
_STRIP_HEIGHT_PX = 128
SUFFIXES_BY_MEDIA_TYPE = {"image/png": (".png",), "image/jpeg": (".jpg", ".jpeg")}


class PlanImage(NamedTuple):
    data: bytes
    media_type: str


def prepare_image(data: bytes, source: str) -> PlanImage:
    """Re-encode a PNG, a JPEG or a PDF's first page. The format is detected from `data`."""
    if len(data) > MAX_IMAGE_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
    if data.startswith(b"%PDF-"):
        data = _render_first_page(data, source)
    too_large_message = (
        f"{source}: more than {MAX_PIXELS // 10**6} million pixels; save a smaller copy"
    )
    try:
        image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
        if image.width * image.height > MAX_PIXELS:
            raise InputError(too_large_message)
        if max(image.size) > MAX_INPUT_SIDE_PX:
            raise InputError(f"{source}: a side is over the limit of {MAX_INPUT_SIDE_PX:,} pixels")
        image_format = "png" if image.format == "PNG" else "jpeg"
        ImageOps.exif_transpose(image, in_place=True)
        rgb_image = _flatten_alpha(image)
        image.close()
    except UnidentifiedImageError:
        raise InputError(f"{source}: not a PNG, JPEG or PDF file") from None
    except Image.DecompressionBombError:
        raise InputError(too_large_message) from None
    except InputError:
        raise
    except Exception:  # Pillow's decoders and its EXIF reader raise many types on damaged data.
        raise InputError(f"{source}: the image is damaged or cut short") from None
    rgb_image.thumbnail((MAX_SIDE_PX, MAX_SIDE_PX))
    output = io.BytesIO()
    rgb_image.save(output, image_format, quality=90)
    return PlanImage(output.getvalue(), f"image/{image_format}")


def _flatten_alpha(image: Image.Image) -> Image.Image:
    """Return `image` as RGB, alpha-composited over a white background."""
    background = Image.new("RGB", image.size, "white")
    # Convert in strips, because each full-size copy can take 320 MB.
    for top_px in range(0, image.height, _STRIP_HEIGHT_PX):
        strip = image.crop((0, top_px, image.width, min(top_px + _STRIP_HEIGHT_PX, image.height)))
        if strip.mode == "I;16":  # `convert` clips 16-bit levels to 8 bits instead of scaling.
            strip = strip.point(lambda level: level / 257).convert("L")
        rgba_strip = strip.convert("RGBA")
        background.paste(rgba_strip, (0, top_px), mask=rgba_strip)
    return background


def _render_first_page(data: bytes, source: str) -> bytes:
    command = [sys.executable, "-P", "-m", "probetrack.files.pdf_page", str(MAX_SIDE_PX)]
    try:
        return subprocess.run(
            command, input=data, capture_output=True, check=True, timeout=PDF_TIMEOUT_S
        ).stdout
    except subprocess.CalledProcessError:
        reason = "is damaged, needs a password, or takes over 1 GiB to render"
        raise InputError(f"{source}: the PDF {reason}") from None
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{source}: rendering the PDF exceeds {PDF_TIMEOUT_S} s; save it as a PNG"
        ) from None
