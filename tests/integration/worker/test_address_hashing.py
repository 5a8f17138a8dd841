"""The live source hashes plain entries' addresses with the site's day keys."""

import copy
import time

import pytest

from probetrack.store.sites import delete_site, save_site
from probetrack_sniffer.protocol.batch import format_stream_key
from tests.support.rooms import ROOM, START_TIME_S
from tests.support.simulated_site import SimulatedSite


@pytest.fixture
def site(backend, site_id):
    with backend.database.begin() as connection:
        stored_site = save_site(connection, site_id, ROOM)
    yield SimulatedSite(stored_site, backend.database)
    with backend.database.begin() as connection:
        delete_site(connection, stored_site.key)


def test_decoding_from_a_saved_state_is_deterministic(site, site_id):
    now = time.time() - START_TIME_S
    site.simulate_agent("s0", now, now + 2)
    for age_s in (0, 86_400, 0, 86_400, 2 * 86_400):
        site.send_plain_entry("s1", now, now - age_s, device="DA:A1:19:00:00:01")
    site.unread_entries[format_stream_key(site_id, "s0")] *= 2
    restored_source = site.create_source()
    restored_source.state = copy.deepcopy(site.source.state)

    readings = site.source.decode_entries(site.unread_entries)

    assert restored_source.decode_entries(site.unread_entries).tolist() == readings.tolist()
    assert restored_source.state == site.source.state
    assert len(readings) == 10 + 5
    today, yesterday, today_again, yesterday_again, two_days_ago = readings["device"][10:]
    assert (today, yesterday) == (today_again, yesterday_again)
    assert len({today, yesterday, two_days_ago}) == 3
