"""Home Assistant's MQTT discovery messages: https://www.home-assistant.io/integrations/mqtt/#mqtt-discovery"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

from export.metadata import get_installed_version
from fedbn.broker.topics import get_sensor_discovery_topic

MAX_TARGET_SENSOR_COUNT = 100


def build_discovery_messages(
    client_id: str,
    run_name: str,
    state_topic: str,
    target_names: Sequence[str],
    expiry_s: int | None,
    *,
    counts_objects: bool = False,
    flags_anomalies: bool = False,
    has_score: bool = True,
) -> dict[str, bytes]:
    """Return the topic and payload of each sensor that reads the predictions on `state_topic`.

    There is one sensor for each of `target_names` or, if that is empty, one for the label and one for its score. A
    sensor becomes unavailable after `expiry_s` without a prediction. `counts_objects` adds one for a detector, and
    `flags_anomalies` one for `is_anomaly`.
    """
    # A template selects a target by index, because Home Assistant would evaluate a name as part of the template.
    sensors: dict[str, dict[str, Any]] = {
        name: {
            "value_template": f"{{{{ (value_json['values'].values() | list)[{index}] }}}}",
            "state_class": "measurement",
        }
        for index, name in enumerate(target_names[:MAX_TARGET_SENSOR_COUNT])
    } or {
        "label": {"value_template": "{{ value_json.label }}"},
        # The score changes with nearly every frame, and Home Assistant writes each change to its database.
        "score": {
            "value_template": "{{ value_json.score | round(2) }}",
            "state_class": "measurement",
            "enabled_by_default": False,
        },
    }
    if not has_score:
        del sensors["score"]
    if flags_anomalies:
        sensors["anomaly"] = {"value_template": "{{ value_json.is_anomaly }}"}
    if counts_objects:
        sensors["objects"] = {"value_template": "{{ value_json.detections | count }}", "state_class": "measurement"}
    version = get_installed_version()
    common_keys: dict[str, Any] = {
        "state_topic": state_topic,
        "device": {"identifiers": [f"fedbn_{client_id}"], "name": client_id, "sw_version": version},
        "origin": {"name": "fedbn-edge", "sw_version": version},
    }
    if expiry_s is not None:
        common_keys["expire_after"] = expiry_s
    messages = {}
    for name, sensor_keys in sensors.items():
        # An id allows only [A-Za-z0-9_-]. The topic distinguishes several predictors on one client.
        unique_id = f"fedbn_{client_id}_{zlib.crc32(f'{state_topic}#{name}'.encode()):08x}"
        config = {"name": f"{run_name} {name}", "unique_id": unique_id, **sensor_keys, **common_keys}
        messages[get_sensor_discovery_topic(client_id, unique_id)] = json.dumps(config).encode()
    return messages
