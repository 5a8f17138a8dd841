"""Destination URL parsing and the address blocklist."""

from ipaddress import ip_address

from hypothesis import given, settings
from hypothesis import strategies as st

from probetrack.common.errors import InputError
from probetrack.notify.network import is_blocked, parse_url


def test_link_local_multicast_and_metadata_addresses_are_blocked():
    """This calls only the predicate: there is no DNS lookup or connection."""
    blocked = "169.254.7.7 fe80::1%eth0 ::ffff:169.254.7.7 64:ff9b::a9fe:707 2002:a9fe:707:: :: "
    blocked += "0.0.0.0 224.0.0.1 255.255.255.255 100.100.100.200 168.63.129.16 fd00:ec2::254"
    allowed = "127.0.0.1 ::1 10.1.2.3 192.168.1.5 100.64.0.9 203.0.113.5 2001:db8::1 fd12::1"
    assert [address for address in blocked.split() if not is_blocked(ip_address(address))] == []
    assert [address for address in allowed.split() if is_blocked(ip_address(address))] == []


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.sampled_from(["http://", "mqtts://", "https://u:", ""]),
    st.text("ab.:/@[]%?#1 \né\N{FULLWIDTH SOLIDUS}\ud800", max_size=14),
)
def test_url_is_rejected_or_round_trips(url_prefix, url_suffix):
    try:
        endpoint = parse_url(url_prefix + url_suffix)
    except InputError:
        return
    assert endpoint.url.isascii()
    assert parse_url(endpoint.url) == endpoint
