"""MQTT topics and Home Assistant discovery messages."""

import json
import re

from probetrack.notify.topics import SiteState, SiteTopics
from tests.support.zone_plans import build_hall, build_rectangle


def test_any_name_gives_valid_and_distinct_topics():
    names = ["a/b", "a+b", "a#b", "a_b", "{{ x }}", "café", "cafè"]
    plan = build_hall(9, 9, **dict.fromkeys(names, build_rectangle(0, 0, 5, 5)))
    state = SiteState({}, set(), dict.fromkeys(names))

    retained = SiteTopics("my.shop", "my/own", "homeassistant").build_retained_messages(plan, state)

    configs = {
        topic: json.loads(payload)
        for topic, payload in retained.items()
        if topic.endswith("/config")
    }
    assert len({config["unique_id"] for config in configs.values()}) == 1 + 2 * len(names)
    for topic, config in configs.items():
        assert re.fullmatch(r"homeassistant(/[\w-]+){3}/config", topic, re.ASCII)
        assert re.fullmatch(r"my/own/my.shop/(people|\w+/[\w-]+)", config["state_topic"], re.ASCII)
        assert config["state_topic"] in retained
        assert "x }}" not in config["value_template"]
    assert json.loads(retained["my/own/my.shop/people"])["people"] is None
