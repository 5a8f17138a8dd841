"""Decoding and normalizing an uploaded plan image."""

import io

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from probetrack.common.errors import InputError
from probetrack.files.plan_image import MAX_SIDE_PX, prepare_image
from tests.support.plan_images import decode_image, encode_plan_image


def test_exif_orientation_is_applied_and_metadata_is_removed():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "A secret"

    data = prepare_image(encode_plan_image("JPEG", exif=exif, comment="A secret"), "photo").data

    assert decode_image(data).size == (300, 400)
    assert b"A secret" not in data


@pytest.mark.parametrize(
    ("mode", "color", "expected_level"),
    [("RGBA", (0, 0, 0, 0), 255), ("I;16", 32_896, 128), ("1", 0, 0)],
)
def test_each_png_mode_is_downscaled_to_rgb_on_a_white_background(mode, color, expected_level):
    buffer = io.BytesIO()
    Image.new(mode, (2 * MAX_SIDE_PX, 8), color).save(buffer, "PNG")

    image = decode_image(prepare_image(buffer.getvalue(), "plan").data)

    assert image.size == (MAX_SIDE_PX, 4)
    assert image.getpixel((9, 2)) == (expected_level,) * 3


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(["PNG", "JPEG"]), st.integers(0, 700), st.binary(min_size=1, max_size=4))
@example("JPEG", 44, b"\1")  # Pillow's EXIF reader raises IndexError.
def test_a_corrupted_image_is_decoded_or_raises_input_error(image_format, offset, corruption):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    data = bytearray(encode_plan_image(image_format, (16, 16), exif=exif))
    offset %= len(data)
    data[offset : offset + len(corruption)] = corruption
    try:
        assert decode_image(prepare_image(bytes(data), "plan").data).mode == "RGB"
    except InputError as error:
        assert str(error).startswith("plan: ")
