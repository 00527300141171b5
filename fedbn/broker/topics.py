"""MQTT topic names. The topic identifies the sender, and the broker's ACL binds that topic to a certificate."""

WILDCARD = "+"
HOME_ASSISTANT_STATUS_TOPIC = "homeassistant/status"


def get_broadcast_topic(run_name: str) -> str:
    return f"fedbn/{run_name}/all"


def get_downlink_topic(run_name: str, client_id: str) -> str:
    return f"fedbn/{run_name}/to/{client_id}"


def get_uplink_topic(run_name: str, client_id: str) -> str:
    return f"fedbn/{run_name}/from/{client_id}"


def get_echo_topic(run_name: str, client_id: str) -> str:
    return f"fedbn/{run_name}/echo/{client_id}"


def get_prediction_topic(run_name: str, client_id: str) -> str:
    return f"fedbn/{run_name}/predictions/{client_id}"


def is_prediction_topic(topic: str, client_id: str) -> bool:
    """Return whether `topic` is the prediction topic of `client_id` in some run."""
    return "/" in topic and topic == get_prediction_topic(parse_run_name(topic), client_id)


def get_sensor_discovery_topic(client_id: str, object_id: str) -> str:
    return f"homeassistant/sensor/{client_id}/{object_id}/config"


def parse_run_name(topic: str) -> str:
    return topic.split("/")[1]


def parse_client_id(topic: str) -> str:
    return topic.rpartition("/")[2]
