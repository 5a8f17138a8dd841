import base64
import hashlib
import hmac
import json
import time

import pytest

from probetrack.site.privacy import Privacy
from tests.support.live_site import ADDRESS, EAST, PLAN, WEST, LiveSite, describe_events
from tests.support.rooms import make_room_walks, write_readings
from tests.support.servers import wait_until

ARRIVAL_EVENTS = ["enter site", "enter west"]


@pytest.fixture
def site(server, site_id):
    return LiveSite(server, site_id, lag_s=3_000)


def simulate_arrival(site):
    site.simulate_bursts(10, {site.cart: WEST, 99: EAST})
    assert wait_until(site.list_event_descriptions) and wait_until(
        lambda: site.list_event_descriptions() == ARRIVAL_EVENTS, 20
    )


def test_device_events_reach_the_api_the_websocket_and_a_signed_webhook(
    server, site, receiver, silent_port
):
    site.post_json("destinations", name="hung", url=f"http://127.0.0.1:{silent_port}")
    site.post_json("destinations", name="hung broker", url=f"mqtt://127.0.0.1:{silent_port}")
    hook = site.post_json(
        "destinations", name="stock", url=f"{receiver.url}/in?key=1", username="u"
    )
    with server.open_websocket(site.id) as socket:
        socket.recv(60)
        simulate_arrival(site)
        site.simulate_bursts(30, {site.cart: EAST})
        site.simulate_until(lambda: "leave site" in site.list_event_descriptions())
        listed, pushed = site.list_items("events")[::-1], []
        while listed[-1] not in pushed:
            pushed += json.loads(socket.recv(60)).get("events", [])

    descriptions = describe_events(listed)
    assert descriptions[:2] == ARRIVAL_EVENTS and descriptions[4:] == ["leave east", "leave site"]
    assert sorted(descriptions[2:4]) == ["enter east", "leave west"]
    assert {event["device"] for event in listed} == {"cart 7"}
    assert pushed == listed
    wait_until(lambda: site.list_items("destinations")[2]["delivered"] == 6)
    assert receiver.list_accepted_events() == [event | {"site": site.id} for event in listed]
    assert [d["waiting"] for d in site.list_items("destinations")] == [6, 6, 0]
    for path, headers, body, _ in receiver.requests:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.{body.decode()}"
        mac = hmac.new(base64.b64decode(hook["secret"][6:]), signed.encode(), hashlib.sha256)
        assert headers["webhook-signature"] == "v1," + base64.b64encode(mac.digest()).decode()
        assert abs(int(headers["webhook-timestamp"]) - time.time()) < 300
        assert (path, headers["authorization"]) == ("/in?key=1", "Basic dTo=")

    page = server.api.get(f"{site.path}/events?limit=4").json()
    assert page["items"] + site.list_items("events", cursor=page["next"]) == listed[::-1]
    assert site.list_event_descriptions(zone="east", device="cart 7") == [
        "enter east",
        "leave east",
    ]
    assert site.list_event_descriptions(to=listed[0]["time"] + 1) == ARRIVAL_EVENTS


def test_a_failing_webhook_is_retried_in_order(site, receiver):
    receiver.statuses = [500, 302]
    site.post_json("destinations", name="flaky", url=receiver.url)
    simulate_arrival(site)

    [failing] = wait_until(lambda: [d for d in site.list_items("destinations") if d["failures"]])
    assert (failing["state"], failing["waiting"]) == ("failing", 2)
    assert "status" in failing["error"]
    [recovered] = wait_until(
        lambda: [d for d in site.list_items("destinations") if d["delivered"] == 2]
    )
    assert (recovered["state"], recovered["error"], recovered["waiting"]) == ("ok", None, 0)
    assert describe_events(receiver.list_accepted_events()) == ARRIVAL_EVENTS
    assert len({headers["webhook-id"] for _, headers, *_ in receiver.requests[:3]}) == 1


def test_home_assistant_gets_discovery_presence_and_events(server, site, mosquitto):
    messages, topic_prefix = mosquitto.record_messages(), f"probetrack/{site.id}"
    login = {"username": mosquitto.username, "password": mosquitto.password}
    broker = site.post_json("destinations", name="house", url=mosquitto.url, **login)
    wait_until(lambda: dict(messages).get(f"{topic_prefix}/status") == "online")

    configs = [(t.split("/")[1], json.loads(text)) for t, text in messages if t.endswith("/config")]
    assert sorted((kind, config["name"]) for kind, config in configs) == [
        ("binary_sensor", "east over capacity"),
        ("device_tracker", "cart 7"),
        ("sensor", "People"),
        ("sensor", "West wing people"),
        ("sensor", "east people"),
    ]
    cart_topic = dict(configs)["device_tracker"]["state_topic"]
    assert json.loads(dict(messages)[cart_topic])["present"] is False

    mosquitto.stop()
    wait_until(lambda: site.list_items("destinations")[0]["state"] == "failing")
    simulate_arrival(site)
    mosquitto.start()
    wait_until(lambda: site.list_items("destinations")[0]["delivered"] == 2)
    messages = mosquitto.record_messages()
    assert json.loads(dict(messages)[cart_topic]) == {
        "device": "cart 7",
        "present": True,
        "zones": ["west"],
    }

    def list_mqtt_events():
        return [json.loads(text) for topic, text in messages if topic == f"{topic_prefix}/events"]

    site.simulate_bursts(30, {site.cart: EAST})
    wait_until(lambda: len(list_mqtt_events()) == 2)
    assert sorted(describe_events(list_mqtt_events())) == ["enter east", "leave west"]
    assert site.post_json(f"destinations/{broker['id']}/test") == {"ok": True, "error": None}
    wait_until(lambda: list_mqtt_events()[-1]["event"] == "test")

    site.post_json("enrolled/remove", address=ADDRESS)
    wait_until(lambda: dict(messages)[cart_topic] == "")
    server.api.delete(f"{site.path}/destinations/{broker['id']}").raise_for_status()
    wait_until(lambda: dict(messages)[f"{topic_prefix}/status"] == "")
    wait_until(lambda: not any(text for t, text in dict(messages).items() if "events" not in t))
    assert mosquitto.record_messages() == []


def test_destinations_are_tested_and_never_show_their_secrets_again(server, site, receiver):
    url = receiver.url.replace("//", "//me:hunter2@") + "/hidden-path"
    added = site.post_json("destinations", name="hook", url=url)
    receiver.statuses = [404]

    test_results = [site.post_json(f"destinations/{added['id']}/test") for _ in range(2)]

    assert test_results == [
        {"ok": False, "error": "it answered with status 404"},
        {"ok": True, "error": None},
    ]
    [destination] = site.list_items("destinations")
    assert (destination["kind"], destination["target"], destination["state"]) == (
        "webhook",
        receiver.url,
        "ok",
    )
    text = json.dumps([destination, site.list_items("audit")])
    assert not any(secret in text for secret in ("hunter2", "hidden-path", added["secret"]))
    server.add_site(f"{site.id}b", PLAN)
    assert server.api.delete(f"{site.path}b/destinations/{added['id']}").status_code == 404
    server.api.delete(f"{site.path}b")
    assert server.api.delete(f"{site.path}/destinations/{added['id']}").status_code == 204
    assert site.list_items("destinations") == []


def test_invalid_requests_are_rejected_with_their_cause(server, site, receiver):
    for change, expected_message in [
        ({"url": "ftp://127.0.0.1/"}, "must start with"),
        ({"url": "http://127.0.0.1:99999"}, "port"),
        ({"url": "http://"}, "host"),
        ({"url": f"{receiver.url}/a\r\nX: 1"}, "control"),
        ({"url": "mqtt://127.0.0.1/topic"}, "topic_prefix"),
        ({"topic_prefix": "a/#"}, "topic_prefix"),
        ({"password": "alone"}, "username"),
        ({"username": "\ud800"}, "username"),
    ]:
        body = json.dumps({"name": "n", "url": receiver.url} | change)
        json_headers = {"Content-Type": "application/json"}
        response = server.api.post(f"{site.path}/destinations", content=body, headers=json_headers)
        assert (response.status_code, expected_message in response.text) == (422, True), (
            response.text
        )
    assert server.api.get(f"{site.path}/events?zone=attic").status_code == 404
    assert server.api.get(f"{site.path}/events?from=9&to=1").status_code == 422


def test_only_operators_see_devices_and_exclusion_erases_their_events(server, site):
    simulate_arrival(site)

    def get_as_role(role, path):
        headers = {"Authorization": f"Bearer {server.create_token(role, site.id)}"}
        return server.api.get(f"{site.path}/{path}", headers=headers)

    assert get_as_role("viewer", "events").json()["items"] == []
    assert get_as_role("viewer", "events?device=cart 7").status_code == 403
    assert len(get_as_role("operator", "events").json()["items"]) == 2
    assert get_as_role("operator", "destinations").status_code == 403
    assert ("operator", "events") in [(e["who"], e["action"]) for e in site.list_items("audit")]
    site.post_json("enrolled", address=ADDRESS, excluded=True)
    assert site.list_items("events") == []


def test_a_plan_change_emits_no_events_and_count_only_hides_device_events(server, site, receiver):
    simulate_arrival(site)
    server.add_site(site.id, PLAN.model_copy(update={"zones": PLAN.zones[::-1]}))
    site.simulate_bursts(10, {site.cart: WEST})
    site.simulate_until(lambda: "leave site" in site.list_event_descriptions())
    assert site.list_event_descriptions() == [*ARRIVAL_EVENTS, "leave west", "leave site"]

    server.add_site(site.id, PLAN.model_copy(update={"privacy": Privacy(profile="count-only")}))
    assert site.list_event_descriptions() == []


def test_a_replay_emits_no_events(server, site, tmp_path):
    readings = write_readings(
        tmp_path / "r.csv", make_room_walks(1, device_count=1), lambda _: "cart 7"
    )
    server.run_command("replay", readings, "--site", site.id)
    assert site.list_items("positions") and site.list_items("events") == []


def test_a_crowd_on_a_count_only_site_raises_an_alarm_everywhere_and_names_no_device(
    server, site_id, receiver, mosquitto
):
    plan = PLAN.model_copy(update={"privacy": Privacy(profile="count-only")})
    site, messages = LiveSite(server, site_id, plan, lag_s=130), mosquitto.record_messages()
    site.post_json("destinations", name="hook", url=receiver.url)
    login = {"username": mosquitto.username, "password": mosquitto.password}
    site.post_json("destinations", name="house", url=mosquitto.url, **login)

    with server.open_websocket(site.id, server.create_token("viewer")) as socket:
        socket.recv(60)
        site.simulate_bursts(120, dict.fromkeys([site.cart, *range(1, 30)], EAST))
        [pushed] = wait_until(lambda: json.loads(socket.recv(60)).get("events"))

    assert (pushed["event"], pushed["zone"], pushed["capacity"]) == ("over-capacity", "east", 2)
    assert (
        describe_events(wait_until(receiver.list_accepted_events))
        == site.list_event_descriptions()
        == ["over-capacity east"]
    )

    def get_state(topic_suffix):
        return json.loads(dict(messages).get(f"probetrack/{site.id}/{topic_suffix}", "{}"))

    wait_until(lambda: get_state("zones/east").get("over_capacity"))
    assert get_state("people")["people"] >= get_state("zones/east")["people"] > 10
    assert get_state("zones/west")["people"] < 2
    assert "cart" not in str(messages)
