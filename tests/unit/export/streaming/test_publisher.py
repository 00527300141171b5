import pytest

from export.streaming import publisher as publisher_module
from export.streaming.publisher import Publisher
from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError
from tests.support.brokers import Mosquitto, find_free_port
from tests.support.mqtt_client import MqttTestClient
from tests.support.waiting import wait_until


def make_publisher(url):
    return Publisher(BrokerSettings((url,)), "pi-1", "t", {"t/config": b"discovery"})


def test_publisher_delivers_predictions_made_before_connection(mosquitto):
    with MqttTestClient(mosquitto.url) as subscriber:
        subscriber.wait_for_connect()
        mosquitto.suspend()
        with make_publisher(mosquitto.url) as publisher:
            for payload in (b"1", b"2", b"3"):
                publisher.publish(payload)
            mosquitto.resume()
        assert [subscriber.wait_for_payload() for _ in range(3)] == [b"1", b"2", b"3"]


def test_publisher_repeats_discovery_when_home_assistant_starts(mosquitto):
    with MqttTestClient(mosquitto.url, topics=["t/config"]) as home_assistant:
        home_assistant.wait_for_connect()
        with make_publisher(mosquitto.url):
            assert home_assistant.wait_for_payload() == b"discovery"
            home_assistant.publish("homeassistant/status", b"online")
            assert home_assistant.wait_for_payload() == b"discovery"


def test_publisher_drops_predictions_during_outage_and_resumes(mosquitto, caplog):
    caplog.set_level("INFO")
    with pytest.raises(FedbnError, match="1 of 2 predictions were not"), make_publisher(mosquitto.url) as publisher:
        wait_until(lambda: "publishing to t" in caplog.text)
        mosquitto.kill()
        wait_until(lambda: "refused the connection" in caplog.text)
        publisher.publish(b"stale")
        mosquitto.start()
        with MqttTestClient(mosquitto.url) as subscriber:
            subscriber.wait_for_connect()
            wait_until(lambda: caplog.text.count("publishing to t") == 2)
            publisher.publish(b"current")
            assert subscriber.wait_for_payload() == b"current"


def test_publisher_does_not_block_when_broker_stops_reading(mosquitto, caplog, monkeypatch):
    caplog.set_level("INFO")
    monkeypatch.setattr(publisher_module, "FLUSH_TIMEOUT_S", 0.1)
    with pytest.raises(FedbnError, match="may not have been published"), make_publisher(mosquitto.url) as publisher:
        wait_until(lambda: "publishing to t" in caplog.text)
        mosquitto.suspend()
        for _ in range(400):  # 20 MB, more than the sockets' buffers hold
            publisher.publish(bytes(50_000))


def test_publisher_names_cause_when_it_never_connects(tmp_path, monkeypatch):
    with Mosquitto(tmp_path, "allow_anonymous false") as broker:
        error_context = pytest.raises(FedbnError, match=r"1 of 1 predictions .* requires authentication")
        with error_context, make_publisher(broker.url) as publisher:
            publisher.publish(b"1")
    monkeypatch.setattr(publisher_module, "CONNECT_TIMEOUT_S", 0.1)
    with pytest.raises(FedbnError, match="1 of 1"), make_publisher(f"127.0.0.1:{find_free_port()}") as publisher:
        publisher.publish(b"1")
