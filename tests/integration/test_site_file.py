import pytest

from probetrack.common.errors import InputError
from probetrack.files.site_file import format_site_toml, parse_site_toml, read_site

SITE_TOML = """name = "Shop"
timezone = "Europe/Paris"
[[floors]]
id = 0
elevation_m = 0
outline = [[[0, 0], [10, 0], [10, 8], [0, 8]]]
[[sniffers]]
id = "a"
floor = "0"
x = 1
y = 2
"""


@pytest.mark.parametrize("building", ["office", "mall"])
def test_site_round_trips_through_toml(shared, building):
    site = read_site(shared / "recordings" / building / "site.toml")

    assert parse_site_toml(format_site_toml(site).encode(), "copy") == site


def test_name_may_contain_zero_width_joiners():
    name = "Studio \U0001f469\u200d\U0001f3a8"

    assert parse_site_toml(SITE_TOML.replace("Shop", name).encode(), "site").name == name


@pytest.mark.parametrize("quotes", ['"""', "'''"])
def test_a_multi_line_string_may_contain_dots(quotes):
    contact = "J. R. Smith at shop.example.co.uk"
    text = f"{SITE_TOML}[privacy]\ncontact = {quotes}\n{contact}{quotes}\n"

    assert parse_site_toml(text.encode(), "site").privacy.contact == contact


def test_crlf_and_byte_order_mark_are_ignored():
    windows_bytes = ("\ufeff" + SITE_TOML.replace("\n", "\r\n")).encode()

    assert parse_site_toml(windows_bytes, "site") == parse_site_toml(SITE_TOML.encode(), "site")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x = 1", "x = ", "line 10"),
        ("x = 1", "x = nan", r"sniffers\[0\].x"),
        ("x = 1\n", "", r"sniffers\[0\]: give both x and y"),
        ("x = 1", "x = 1\nhieght_m = 2", r"sniffers\[0\].hieght_m: unknown key"),
        ('floor = "0"', 'floor = "1"', r"sniffers\[0\].floor: there is no floor '1'"),
        ("Europe/Paris", "../Paris", "timezone: '../Paris' is not a time zone"),
        ("[10, 8], [0, 8]", "[0, 8], [10, 8]", r"floors\[0\].outline\[0\]: .*crosses itself"),
        ("[10, 0]", "[10000, 0]", "lengths must be in metres"),
        ("y = 2", 'y = 2\n[[sniffers]]\nid = "a"', "the id 'a' is used 2 times"),
        ("x = 1", "x = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_invalid_site_error_names_the_key_or_line(old, new, message):
    with pytest.raises(InputError, match=f"^shop.toml: .*{message}"):
        parse_site_toml(SITE_TOML.replace(old, new).encode(), "shop.toml")
