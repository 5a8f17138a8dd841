import pytest

from probetrack.analytics.categories import Category
from probetrack.common.errors import InputError
from probetrack.files.enrolments import read_enrolments

FIRST_LINES = "address,name,category\n00:00:5e:00:53:01,Cart,\n"


def test_a_spreadsheet_export_is_read_with_a_default_category(tmp_path):
    path = tmp_path / "devices.csv"
    path.write_text(
        "\ufeffName;Room;Address;Category\r\nZoë;1;00-00-5E-00-53-01;Staff\r\n=Cart;2;00005e005302;\r\n"
    )

    assert read_enrolments(path, Category.VISITOR) == [
        (bytes.fromhex("00005e005301"), "Zoë", Category.STAFF),
        (bytes.fromhex("00005e005302"), "=Cart", Category.VISITOR),
    ]


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("00:00:5e,A,", "address '00:00:5e' is not a MAC address"),
        ("00-00-5E-00-53-01,A,", "address .* is also on an earlier line"),
        ("00:00:5e:00:53:02,Cart,", "name 'Cart' is also on an earlier line"),
        ("00:00:5e:00:53:02,,", "name is empty"),
        (f"00:00:5e:00:53:02,{'a' * 65},", "name .* is longer than 64"),
        ("00:00:5e:00:53:02,a\x07b,", "name .* has control characters"),
        ("00:00:5e:00:53:02,0123456789abcdef,", "name .* must not look like"),
        ("00:00:5e:00:53:02,A,guest", "category 'guest' is not one of visitor, staff, asset"),
    ],
)
def test_an_invalid_row_is_rejected_with_its_line_number(tmp_path, line, expected_error):
    path = tmp_path / "devices.csv"
    path.write_text(FIRST_LINES + line)

    with pytest.raises(InputError, match=f"devices.csv, line 3: {expected_error}"):
        read_enrolments(path, Category.ASSET)
