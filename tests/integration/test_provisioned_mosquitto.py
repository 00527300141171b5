"""The access control of the provisioned configuration, checked against a real Mosquitto."""

import shutil

import psutil
import pytest

from coordinator.provisioning.fleet import provision_fleet
from fedbn.broker.events import Connected, Received
from tests.support.mqtt_client import MqttTestClient, get_first_event
from tests.support.provisioned import ProvisionedMosquitto

FORBIDDEN_TOPIC_FILTERS = ["#", "fedbn/#", "fedbn/run/from/+", "fedbn/run/from/pi-b", "fedbn/run/to/pi-b"]


@pytest.fixture
def broker(tmp_path):
    with ProvisionedMosquitto(tmp_path / "a fleet #1", "pi-a", "pi-b") as broker:
        yield broker


def make_client(broker, name, topics=("#",)):
    return MqttTestClient(credentials=broker.output_directory / name, topics=topics)


def collect_topics_until(subscriber, last_topic):
    """Return the topics received before `last_topic`. The broker preserves each publisher's message order."""
    topics = set()
    while (topic := subscriber.wait_for_event(Received).topic) != last_topic:
        topics.add(topic)
    return topics


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_broker_listens_only_on_loopback_when_host_is_loopback(tmp_path, host):
    with ProvisionedMosquitto(tmp_path / "fleet", host=host) as broker:
        sockets = psutil.Process(broker.process.pid).net_connections()
        assert [entry.laddr for entry in sockets if entry.status == "LISTEN"] == [("127.0.0.1", broker.port)]
        assert get_first_event(credentials=broker.output_directory / "coordinator") == Connected(
            f"mqtts://{host}:{broker.port}"
        )


def test_broker_rejects_client_without_certificate(broker):
    for login in ({}, {"username": "coordinator", "password": "anything"}):
        event = get_first_event(broker.url, ca_file=broker.output_directory / "pi-a/ca.crt", **login)
        assert "requires a client certificate" in event.reason and event.is_permanent


def test_broker_rejects_revoked_certificate_and_accepts_replacement(broker, tmp_path):
    revoked_credentials = {
        name: shutil.copytree(broker.output_directory / name, tmp_path / name) for name in ("pi-a", "pi-b")
    }
    assert provision_fleet(broker.output_directory, ["pi-b"], revoke=["pi-a", "pi-b"]).needs_restart
    provision_fleet(broker.output_directory, ["pi-c"])  # a later call must keep the revocations
    broker.restart()
    for directory in revoked_credentials.values():
        event = get_first_event(credentials=directory)
        assert "is revoked" in event.reason and event.is_permanent
    assert not (broker.output_directory / "pi-a").exists()
    for name in ("pi-b", "pi-c", "coordinator"):
        assert get_first_event(credentials=broker.output_directory / name) == Connected(broker.url)


def test_broker_accepts_new_client_without_restart(broker):
    provision_fleet(broker.output_directory, ["pi-c"])
    with make_client(broker, "coordinator") as coordinator, make_client(broker, "pi-c") as client_c:
        coordinator.wait_for_connect()
        client_c.wait_for_connect().publish("fedbn/run/from/pi-c", b"hello")
        assert coordinator.wait_for_event() == Received("fedbn/run/from/pi-c", b"hello")


@pytest.mark.parametrize("claimed_name", [None, "coordinator", "pi-b"])
def test_acl_blocks_publishing_as_coordinator_or_other_client(broker, claimed_name):
    with (
        make_client(broker, "coordinator") as coordinator,
        make_client(broker, "pi-b") as client_b,
        MqttTestClient(credentials=broker.output_directory / "pi-a", username=claimed_name) as client_a,
    ):
        coordinator.wait_for_connect(), client_b.wait_for_connect(), client_a.wait_for_connect()
        for topic in ("all", "to/pi-b", "from/pi-b", "from/coordinator", "echo/pi-b", "from/pi-a"):
            client_a.publish(f"fedbn/run/{topic}", b"spoofed")
        assert collect_topics_until(coordinator, "fedbn/run/from/pi-a") == set()
        coordinator.publish("fedbn/last/to/pi-b", b"")
        assert collect_topics_until(client_b, "fedbn/last/to/pi-b") == set()


def test_acl_limits_client_to_broadcast_and_own_topics(broker):
    with (
        make_client(broker, "coordinator") as coordinator,
        make_client(broker, "pi-b") as client_b,
        make_client(broker, "pi-a", FORBIDDEN_TOPIC_FILTERS) as client_a,
    ):
        coordinator.wait_for_connect(), client_b.wait_for_connect(), client_a.wait_for_connect()
        client_b.publish("fedbn/run/echo/pi-b", b"")
        assert client_b.wait_for_event().topic == "fedbn/run/echo/pi-b"
        client_b.publish("fedbn/run/from/pi-b", b"an update")
        assert coordinator.wait_for_payload() == b"an update"
        for topic in ("run/to/pi-b", "run/all", "run/to/pi-a", "last/all"):
            coordinator.publish(f"fedbn/{topic}", b"")
        assert collect_topics_until(client_a, "fedbn/last/all") == {"fedbn/run/all", "fedbn/run/to/pi-a"}


def test_acl_limits_predictions_to_their_client_and_home_assistant(broker):
    provision_fleet(broker.output_directory, ["homeassistant"])
    with (
        make_client(broker, "coordinator") as coordinator,
        make_client(broker, "homeassistant") as home_assistant,
        make_client(broker, "pi-b") as client_b,
        make_client(broker, "pi-a") as client_a,
    ):
        for client in (coordinator, home_assistant, client_b, client_a):
            client.wait_for_connect()
        for client_id in ("pi-b", "pi-a"):
            client_a.publish(f"homeassistant/sensor/{client_id}/label/config", b"")
            client_a.publish(f"fedbn/run/predictions/{client_id}", b"")
            client_a.publish("homeassistant/status", b"online")
        topics = collect_topics_until(home_assistant, "fedbn/run/predictions/pi-a")
        assert topics == {"homeassistant/sensor/pi-a/label/config"}
        home_assistant.publish("homeassistant/status", b"online")
        assert collect_topics_until(client_b, "homeassistant/status") == set()
        assert collect_topics_until(coordinator, "homeassistant/status") == set()
