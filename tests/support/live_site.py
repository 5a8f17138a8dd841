"""A room on the running server, whose sniffers the test simulates."""

import itertools
import time

from probetrack.site.plan import Zone
from probetrack.site.tracking import Tracking
from probetrack.store.keys import ensure_day_keys
from probetrack.store.sites import load_site
from probetrack.stream.batches import pack_records
from probetrack_sniffer.protocol.batch import BATCH_FIELD, Batch, format_stream_key, pack_batch
from probetrack_sniffer.protocol.pseudonyms import Pseudonymizer, parse_address
from tests.support.rooms import ROOM, make_room_burst
from tests.support.servers import wait_until
from tests.support.zone_plans import build_rectangle

ADDRESS = "00:00:5e:00:53:01"
WEST, EAST = (3, 3), (17, 12)
PLAN = ROOM.model_copy(
    update={
        "zones": [
            Zone(id="west", floor="0", polygon=build_rectangle(0, 0, 10, 15), name="West wing"),
            Zone(id="east", floor="0", polygon=build_rectangle(10, 0, 20, 15), capacity=2),
        ],
        "tracking": Tracking(visit_timeout_s=60, self_calibrate=False),
    }
)


class LiveSite:
    """Its clock `now` starts `lag_s` in the past, and advances only in `simulate_bursts`."""

    def __init__(self, server, site_id, plan=PLAN, lag_s=200):
        self.server, self.id, self.path = server, site_id, f"/sites/{site_id}"
        self.now, self._sequence = time.time() - lag_s, itertools.count(1)
        server.add_site(site_id, plan)
        self.post_json("enrolled", address=ADDRESS, name="cart 7")
        with server.backend.database.begin() as connection:
            key = ensure_day_keys(connection, load_site(connection, site_id), time.time())[0].key
        self.cart = Pseudonymizer(key).hash_address(parse_address(ADDRESS))

    def post_json(self, path, **body):
        response = self.server.api.post(f"{self.path}/{path}", json=body)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def list_items(self, path, **parameters):
        return self.server.list_items(f"{self.path}/{path}", **parameters)

    def simulate_bursts(self, duration_s, positions_m=None):
        """Advance by `duration_s`, with a burst every 2 s from each device in `positions_m`."""
        with self.server.backend.redis.pipeline() as pipe:
            for _ in range(0, duration_s, 2):
                bursts = [
                    make_room_burst(self.now + 0.1, d, *position_m)
                    for d, position_m in (positions_m or {}).items()
                ]
                self.now += 2
                sequence = next(self._sequence)
                for i, name in enumerate(ROOM.sniffer_ids):
                    records = b"".join(pack_records(readings[i : i + 1]) for readings in bursts)
                    batch = pack_batch(Batch(1, sequence, self.now, records, {}))
                    pipe.xadd(format_stream_key(self.id, name), {BATCH_FIELD: batch})
            pipe.execute()

    def simulate_until(self, condition, positions_m=None):
        def advance_and_check():
            assert self.now < time.time(), "the simulated clock has reached the wall clock"
            self.simulate_bursts(4, positions_m)
            time.sleep(0.15)
            return condition()

        return wait_until(advance_and_check)

    def list_event_descriptions(self, **parameters):
        return describe_events(reversed(self.list_items("events", **parameters)))


def describe_events(events):
    return [f"{event['event']} {event['zone'] or 'site'}" for event in events]
