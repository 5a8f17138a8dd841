import sqlalchemy as sa

from probetrack.store import events
from probetrack.store.destinations import destinations
from probetrack.store.sites import load_site
from tests.support.rooms import ROOM
from tests.support.servers import start_server, wait_until


def test_events_wait_while_the_key_is_missing_or_wrong(tmp_path, receiver):
    with start_server(tmp_path) as server:
        server.add_site("shop", ROOM)
        database, key_file = server.backend.database, server.backend.settings.secret_key_file
        path = "/sites/shop/destinations"
        request = {"name": "hook", "url": f"{receiver.url}/hook?token=abc"}
        added = server.api.post(path, json=request).raise_for_status().json()
        key = key_file.read_text()
        key_file.unlink()
        with database.begin() as connection:
            stored = str(connection.execute(sa.select(destinations)).one()._asdict())
            alarm = events.Event(2.0, "over-capacity", "east", people=3.0, capacity=2)
            events.add_events(connection, load_site(connection, "shop").key, [alarm])
        assert added["secret"] not in stored and "token=abc" not in stored

        wait_until(lambda: server.list_items(path)[0]["failures"])
        [destination] = server.list_items(path)
        assert (destination["state"], destination["waiting"]) == ("failing", 1)
        assert f"cannot read the key file {key_file}" in destination["error"]
        key_file.write_text("0" * 64)
        test_result = server.api.post(f"{path}/{added['id']}/test").json()
        assert (
            not test_result["ok"] and "is not the key that encrypted them" in test_result["error"]
        )

        key_file.write_text(key)
        assert [event["event"] for event in wait_until(receiver.list_accepted_events)] == [
            "over-capacity"
        ]
        assert receiver.requests[0][0] == "/hook?token=abc"
