"""The assignment of channels to radios."""

import pytest

from probetrack_sniffer.cli import _build_parser
from probetrack_sniffer.commands.run import make_channel_selector
from probetrack_sniffer.transport.site_connection import StandaloneConnection


@pytest.mark.parametrize(
    ("options", "first_slot_channels", "second_slot_channels"),
    [
        ([], [6, 1], [6, 1]),
        (["--channel", "1"], [1, 6], [1, 6]),
        (["--hop", "1,6,11"], [1, 6], [6, 11]),
    ],
)
def test_each_radio_gets_a_different_channel(options, first_slot_channels, second_slot_channels):
    interface_options = ["--interface", "a", "--interface", "b", "--interface", "c=36"]
    arguments = _build_parser().parse_args(["run", *interface_options, *options])
    connection = StandaloneConnection("redis://127.0.0.1:1", "site", "s0", lambda _: None)
    connection.channel = 6

    selectors = [
        make_channel_selector(arguments, connection, radio_index) for radio_index in range(3)
    ]

    assert [select_channel(3_000) for select_channel in selectors] == [*first_slot_channels, 36]
    assert [select_channel(3_001) for select_channel in selectors] == [*second_slot_channels, 36]
