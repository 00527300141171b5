import json
import re

import jinja2
import pytest

from export.streaming.discovery import build_discovery_messages


def render_states(messages, prediction):
    """Return each sensor's state, as Home Assistant computes it from `prediction`."""
    configs = map(json.loads, messages.values())
    return {
        config["name"]: jinja2.Template(config["value_template"]).render(value_json=prediction) for config in configs
    }


@pytest.mark.parametrize("label", ["cat", None])  # Home Assistant shows the state "None" as unknown
def test_discovery_templates_read_label_and_score(label):
    messages = build_discovery_messages("pi-1", "pets", "a/b", [], None)
    assert render_states(messages, {"label": label, "score": 0.987}) == {"pets label": str(label), "pets score": "0.99"}


def test_discovery_of_anomaly_detector_reads_alarm_and_no_score():
    messages = build_discovery_messages("pi-1", "pump", "a/b", [], None, flags_anomalies=True, has_score=False)
    states = render_states(messages, {"label": "anomaly", "score": None, "is_anomaly": True})
    assert states == {"pump label": "anomaly", "pump anomaly": "True"}


def test_discovery_keeps_target_names_out_of_templates_and_topics():
    values = {"{{ 6 * 7 }}']": 1.5, "values": 2.5, "°C/h #+": 3.5}
    messages = build_discovery_messages("pi-1", "oven", "a/b", list(values), None)
    assert render_states(messages, {"values": values}) == {f"oven {name}": str(value) for name, value in values.items()}
    assert all(re.fullmatch(r"homeassistant/sensor/pi-1/[\w-]+/config", topic, re.ASCII) for topic in messages)


def test_discovery_ids_differ_between_topics_and_clients():
    messages = [build_discovery_messages(client_id, "run", topic, [], 60) for client_id, topic in ("ax", "ay", "bx")]
    assert len({json.loads(payload)["unique_id"] for message in messages for payload in message.values()}) == 6
