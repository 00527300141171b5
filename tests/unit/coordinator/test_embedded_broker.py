import subprocess
import sys

import pytest

from coordinator.embedded_broker import embedded_broker
from fedbn.errors import FedbnError
from tests.support.brokers import is_listening
from tests.support.mqtt_client import MqttTestClient
from tests.support.waiting import wait_until


def test_embedded_broker_forwards_on_loopback_and_stops_on_exit(tmp_path, monkeypatch):
    (tmp_path / "coordinator.py").write_text("raise SystemExit('this file shadows the package')")
    monkeypatch.chdir(tmp_path)
    with embedded_broker(0) as url, MqttTestClient(url, topics=["fedbn/+/all"]) as client:
        host, port = url.removeprefix("mqtt://").split(":")
        client.wait_for_connect().publish("fedbn/run/all", bytes(60_000))
        assert (host, client.wait_for_payload()) == ("127.0.0.1", bytes(60_000))
    assert not is_listening(int(port))


def test_embedded_broker_raises_when_port_is_in_use(mosquitto):
    with pytest.raises(FedbnError, match=f"--broker 127.0.0.1:{mosquitto.port}"), embedded_broker(mosquitto.port):
        pass


def test_embedded_broker_exits_when_parent_is_killed():
    script = (
        "from coordinator.embedded_broker import *\nwith embedded_broker(0) as url: print(url, flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        port = int(parent.stdout.readline().rpartition(b":")[2])
        assert is_listening(port)
        parent.kill()
    wait_until(lambda: not is_listening(port))
