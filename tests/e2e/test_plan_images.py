"""Plan images and site files, through the API and the commands."""

import pytest
from PIL import Image

from probetrack.files.plan_image import MAX_IMAGE_BYTES
from probetrack.files.site_file import read_site, write_site
from tests.support.plan_images import decode_image, encode_plan_image, encode_png_with_declared_size
from tests.support.rooms import ROOM

BINARY_HEADERS = {"Content-Type": "application/octet-stream"}


def upload_image(server, site_id, data, name="plan.png", **headers):
    path = f"/sites/{site_id}/plan-image"
    return server.api.put(
        path, params={"name": name}, content=data, headers=BINARY_HEADERS | headers
    )


def make_room_with_image(name):
    floor = ROOM.floors[0].model_copy(update={"plan_image": name, "plan_bounds": (0, 0, 20, 15)})
    return ROOM.model_copy(update={"floors": [floor]})


@pytest.mark.parametrize(
    ("image_format", "stored_format"), [("PNG", "png"), ("JPEG", "jpeg"), ("PDF", "png")]
)
def test_only_the_pixels_of_an_upload_are_kept(server, site_id, image_format, stored_format):
    server.add_site(site_id, ROOM)

    assert (
        upload_image(server, site_id, encode_plan_image(image_format) + b"\n%<script>").status_code
        == 204
    )

    response = server.api.get(f"/sites/{site_id}/plan-image?name=plan.png")
    image = decode_image(response.content).convert("L").resize((4, 3))
    assert response.headers["content-type"] == f"image/{stored_format}"
    assert b"<script>" not in response.content
    assert image.getpixel((0, 0)) < 20 and image.getpixel((3, 2)) > 235
    conditional_response = server.api.get(
        response.url, headers={"If-None-Match": response.headers["etag"]}
    )
    assert conditional_response.status_code == 304


# By a substring of the expected error message.
INVALID_UPLOADS = {
    "not a PNG, JPEG or PDF": b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>',
    "not a PNG": encode_plan_image("GIF"),
    "damaged or cut short": encode_plan_image("PNG")[:200],
    "damaged": encode_plan_image("JPEG")[:900],
    "PDF is damaged": encode_plan_image("PDF")[:300],
    "80 million pixels": encode_png_with_declared_size(10_000, 10_000),
    "million pixels": encode_png_with_declared_size(100_000, 100_000),
    "limit of 20 MiB": encode_plan_image("PNG") + bytes(MAX_IMAGE_BYTES),
}


def test_an_invalid_upload_is_rejected_with_the_reason_and_replaces_nothing(server, site_id):
    server.add_site(site_id, ROOM)
    upload_image(server, site_id, encode_plan_image("PNG"))

    for expected_message, data in INVALID_UPLOADS.items():
        response = upload_image(server, site_id, data)
        assert response.status_code == 422
        assert response.json()["detail"].startswith("plan.png: ")
        assert expected_message in response.json()["detail"]

    operator_authorization = f"Bearer {server.create_token('operator')}"
    assert (
        upload_image(
            server, site_id, encode_plan_image("JPEG"), Authorization=operator_authorization
        ).status_code
        == 403
    )
    stored_response = server.api.get(f"/sites/{site_id}/plan-image?name=plan.png")
    assert (
        decode_image(stored_response.content).format,
        decode_image(stored_response.content).size,
    ) == ("PNG", (400, 300))


def test_the_mall_keeps_its_plans_through_import_and_export(server, shared, site_id, tmp_path):
    mall_directory = shared / "recordings/mall"
    server.run_command("site", "import", mall_directory / "site.toml", "--id", site_id)
    server.run_command("site", "export", site_id, "--out", tmp_path / "site.toml")

    assert read_site(tmp_path / "site.toml") == read_site(mall_directory / "site.toml")
    for name in ("F1.png", "F2.png", "F3.png"):
        assert (
            decode_image((tmp_path / name).read_bytes()).size
            == Image.open(mall_directory / name).size
        )


def test_an_export_stays_in_its_directory_and_overwrites_no_image(server, site_id, tmp_path):
    server.add_site(site_id, make_room_with_image("../plan.pdf"))
    upload_image(server, site_id, encode_plan_image("PNG"), "../plan.pdf")
    (output_directory := tmp_path / "out").mkdir()
    (output_directory / "plan.png").write_bytes(b"existing file")

    server.run_command("site", "export", site_id, "--out", output_directory / "site.toml")

    assert [*tmp_path.iterdir()] == [output_directory]
    assert (output_directory / "plan.png").read_bytes() == b"existing file"
    assert (
        Image.open(
            output_directory / read_site(output_directory / "site.toml").floors[0].plan_image
        ).format
        == "PNG"
    )


def test_an_import_with_an_invalid_image_changes_nothing(server, site_id, tmp_path):
    write_site(tmp_path / "site.toml", make_room_with_image("plan.png"))
    (tmp_path / "plan.png").write_text("not an image")

    result = server.run_command(
        "site", "import", tmp_path / "site.toml", "--id", site_id, check=False
    )

    assert result.returncode != 0
    assert "plan.png: not a PNG, JPEG or PDF" in result.stderr
    assert server.api.get(f"/sites/{site_id}").status_code == 404


def test_an_exported_site_file_parses_to_the_same_plan(server, site_id):
    server.add_site(site_id, ROOM)
    exported = server.api.get(f"/sites/{site_id}/site-file").content

    valid_response = server.api.post("/site-file", content=exported, headers=BINARY_HEADERS)
    invalid_response = server.api.post(
        "/site-file?name=a.toml", content=b"name = \n", headers=BINARY_HEADERS
    )

    assert valid_response.json() == ROOM.model_dump(mode="json")
    assert invalid_response.status_code == 422
    assert (
        "a.toml" in invalid_response.json()["detail"]
        and "line 1" in invalid_response.json()["detail"]
    )
