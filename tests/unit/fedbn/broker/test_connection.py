import queue
import random
import resource
import socket
import statistics
import threading
import time
from contextlib import ExitStack

import psutil
import pytest
from paho.mqtt import publish

from fedbn.broker import session
from fedbn.broker.connection import Connection
from fedbn.broker.events import Connected, Disconnected, Received
from fedbn.broker.settings import BrokerSettings
from tests.support.brokers import Mosquitto, find_free_port
from tests.support.mqtt_client import MqttTestClient
from tests.support.provisioned import ProvisionedMosquitto
from tests.support.scripted_broker import make_connack, make_suback, run_scripted_broker
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import wait_until

CHUNK = random.Random(0).randbytes(60_000)


def assert_round_trip(client, topic="t", chunk_count=12):
    messages = [b"", b"small", *(CHUNK[sequence:] for sequence in range(chunk_count)), b"last"]
    for message in messages:
        client.publish(topic, message)
    assert [client.wait_for_payload() for _ in messages] == messages


def test_events_include_broker_url_and_topic(mosquitto):
    with MqttTestClient(mosquitto.url, topics=["a/+"]) as client:
        assert client.wait_for_event() == Connected(mosquitto.url)
        publish.single("a/b", CHUNK, hostname="127.0.0.1", port=mosquitto.port)
        assert client.wait_for_event() == Received("a/b", CHUNK)


def test_connection_supports_all_schemes(tmp_path):
    fleet_directory = ProvisionedMosquitto(tmp_path / "fleet").output_directory
    files = {"certfile": "cert.crt", "keyfile": "private.key", "cafile": "ca.crt"}
    tls = [f"{option} {fleet_directory}/broker/{file_name}" for option, file_name in files.items()]
    mqtts, ws, wss = find_free_port(), find_free_port(), find_free_port()
    websockets = ["protocol websockets", "socket_domain ipv4"]
    listeners = [f"listener {ws} 127.0.0.1", *websockets, f"listener {wss} 127.0.0.1", *websockets, *tls]
    with Mosquitto(tmp_path, *listeners, f"listener {mqtts} 127.0.0.1", *tls) as broker:
        wait_until(lambda: "running" in broker.log_path.read_text())
        sockets = psutil.Process(broker.process.pid).net_connections()
        assert {entry.laddr.ip for entry in sockets} == {"127.0.0.1"}
        for scheme, port in {"mqtt": broker.port, "mqtts": mqtts, "ws": ws, "wss": wss}.items():
            ca_file = fleet_directory / "broker/ca.crt" if scheme in ("mqtts", "wss") else None
            with MqttTestClient(f"{scheme}://127.0.0.1:{port}", ca_file=ca_file) as client:
                # Mosquitto 2.0.11 sends about 40 kB/s over a WebSocket.
                assert_round_trip(client.wait_for_connect(), chunk_count=1 if scheme.startswith("ws") else 12)


@pytest.mark.skipif(not hasattr(socket, "TCP_QUICKACK"), reason="TCP_QUICKACK is specific to Linux")
def test_small_messages_avoid_delayed_ack(mosquitto):
    # Not a benchmark: the kernel's delayed ACK takes at least 40 ms, and would affect nearly every exchange.
    with MqttTestClient(mosquitto.url, topics=["a"]) as first, MqttTestClient(mosquitto.url, topics=["b"]) as second:
        first.wait_for_connect(), second.wait_for_connect()
        durations_s = []
        for _ in range(40):
            started_at = time.monotonic()
            for sender, topic, receiver in ((first, "b", second), (second, "a", first)):
                for message in (b"1", b"2", b"3"):
                    sender.publish(topic, message)
                assert [receiver.wait_for_payload() for _ in range(3)] == [b"1", b"2", b"3"]
            durations_s.append(time.monotonic() - started_at)
    assert statistics.median(durations_s) < 0.04


def test_publish_preserves_order_when_called_from_many_threads(mosquitto):
    def publish_messages(client, thread_index):
        for sequence in range(50):
            client.publish("t", bytes([thread_index, sequence]) + CHUNK)

    with MqttTestClient(mosquitto.url) as client:
        client.wait_for_connect()
        for thread_index in range(4):
            threading.Thread(target=publish_messages, args=(client, thread_index)).start()
        payloads = [client.wait_for_payload() for _ in range(200)]
    assert all(payload[2:] == CHUNK for payload in payloads)
    for thread_index in range(4):
        assert [payload[1] for payload in payloads if payload[0] == thread_index] == list(range(50))


def test_connection_retries_before_broker_starts_and_after_restart(tmp_path):
    broker = Mosquitto(tmp_path)
    with MqttTestClient(broker.url) as client:
        assert "refused the connection" in client.wait_for_event().reason
        client.connection.subscribe_optional("extra")
        for _ in range(2):
            client.publish("t", b"dropped while disconnected")
            with broker:
                assert_round_trip(client.wait_for_connect(), "extra")
            assert client.wait_for_event(Disconnected).is_transient


def test_connection_continues_when_callback_raises(mosquitto, caplog):
    events = queue.SimpleQueue()

    def handle_event(event):
        events.put(event)
        if isinstance(event, Connected):
            connection.publish("t", b"from the callback")
        raise RuntimeError("a bug")

    connection = Connection(BrokerSettings((mosquitto.url,)), "test", ["t"], handle_event)
    with connection:
        assert [events.get(timeout=60), events.get(timeout=60).payload] == [
            Connected(mosquitto.url),
            b"from the callback",
        ]
    assert "a bug" in caplog.text


def test_connections_work_above_descriptor_1023_without_leaks(mosquitto):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
    initial_descriptor_count = psutil.Process().num_fds()
    with ExitStack() as stack:
        clients = [stack.enter_context(MqttTestClient(mosquitto.url)).wait_for_connect() for _ in range(400)]
        assert psutil.Process().num_fds() > 1100
        clients[-1].publish("t", b"to all")
        assert {client.wait_for_payload() for client in clients} == {b"to all"}
    assert psutil.Process().num_fds() < initial_descriptor_count + 10


def test_exit_flushes_pending_messages(mosquitto):
    with MqttTestClient(mosquitto.url) as reader:
        reader.wait_for_connect()
        # `writer` also subscribes to "t", and closing a socket with unread input discards its pending output.
        with MqttTestClient(mosquitto.url) as writer:
            writer.wait_for_connect()
            for sequence in range(20):
                writer.publish("t", bytes([sequence]) + CHUNK)
        assert [reader.wait_for_payload()[0] for _ in range(20)] == list(range(20))


def test_send_queue_is_bounded_and_nonblocking_when_broker_is_suspended(mosquitto, monkeypatch):
    monkeypatch.setattr(session, "MAX_SEND_QUEUE_BYTES", 1 << 20)
    with MqttTestClient(mosquitto.url) as client:
        client.wait_for_connect()
        mosquitto.suspend()
        for _ in range(2000):
            client.publish("t", CHUNK)
        mosquitto.resume()
        received_count = 0
        while client.wait_for_payload() == CHUNK:
            received_count += 1
            client.publish("t", b"end marker")
        assert 17 <= received_count < 1000  # the queue limit plus the kernel's socket buffers

        mosquitto.suspend()
        for _ in range(2000):
            client.publish("t", CHUNK)
    client.connection._thread.join(10)  # far below the keepalive, which would also stop the thread
    assert not client.connection._thread.is_alive()


def test_keepalive_maintains_idle_connection_and_detects_suspended_broker(mosquitto):
    with MqttTestClient(mosquitto.url, keepalive_s=2) as client:
        client.wait_for_connect()
        with pytest.raises(queue.Empty):
            client.wait_for_event(timeout_s=4)
        mosquitto.suspend()
        assert "stopped responding" in client.wait_for_event().reason
        mosquitto.resume()
        assert_round_trip(client.wait_for_connect())


def test_exit_does_not_wait_for_blocked_dns_lookup(monkeypatch):
    lookup_started, lookup_released = threading.Event(), threading.Event()

    def block_lookup(*_):
        lookup_started.set()
        lookup_released.wait()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", block_lookup)
    with MqttTestClient("localhost") as client:
        lookup_started.wait()
    lookup_released.set()
    client.connection._thread.join()
    with pytest.raises(queue.Empty):
        client.wait_for_event(timeout_s=0)


def test_reconnect_backoff_increases():
    times = queue.SimpleQueue()
    with Connection(
        BrokerSettings((f"127.0.0.1:{find_free_port()}",)), "test", [], lambda _: times.put(time.monotonic())
    ):
        *_, fourth_time, fifth_time = (times.get(timeout=60) for _ in range(5))
    assert fifth_time - fourth_time >= 0.4  # half of 0.1 s doubled three times


def test_connection_fails_over_to_next_address(mosquitto):
    with (
        run_scripted_broker([make_connack(5)]) as rejecting_url,
        TcpProxy(mosquitto.port) as proxy,
        MqttTestClient(rejecting_url, proxy.url, mosquitto.url) as client,
    ):
        first_failure = client.wait_for_event()
        assert (first_failure.is_permanent, first_failure.is_transient) == (False, True)
        assert client.wait_for_event() == Connected(proxy.url)
        assert_round_trip(client)
        assert min(proxy.bytes_up, proxy.bytes_down) > 12 * 59_000
        proxy.disconnect()
        assert client.wait_for_event(Connected).url == mosquitto.url


def test_denied_subscription_is_reported_and_retried():
    with (
        run_scripted_broker([make_connack(), make_suback(0x80)], [make_connack(), make_suback()]) as url,
        MqttTestClient(url) as client,
    ):
        denial = client.wait_for_event()
        assert "refused a subscription to t" in denial.reason and denial.is_transient
        assert client.wait_for_event() == Connected(url)
