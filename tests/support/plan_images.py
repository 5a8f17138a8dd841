"""Image files to upload as floor plans."""

import io
import struct
import zlib

from PIL import Image, ImageDraw


def encode_plan_image(image_format, size_px=(400, 300), **save_options):
    """Return the bytes of a white image whose top left quarter is black."""
    image, buffer = Image.new("RGB", size_px, "white"), io.BytesIO()
    width_px, height_px = size_px
    ImageDraw.Draw(image).rectangle((0, 0, width_px / 2, height_px / 2), fill="black")
    image.save(buffer, image_format, **save_options)
    return buffer.getvalue()


def encode_png_with_declared_size(width_px, height_px):
    """Return a small PNG whose IHDR chunk (bytes 12 to 33, with its CRC) declares another size."""
    png = encode_plan_image("PNG")
    header_chunk = b"IHDR" + struct.pack(">II", width_px, height_px) + png[24:29]
    return png[:12] + header_chunk + struct.pack(">I", zlib.crc32(header_chunk)) + png[33:]


def decode_image(data):
    return Image.open(io.BytesIO(data))
