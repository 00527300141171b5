"""Runs over brokers and connections that limit, drop, stall or reject messages."""

import signal
import subprocess

import pytest

from fedbn.codecs.lossless import encode_snapshot
from tests.support.brokers import Mosquitto, find_executable, find_free_port
from tests.support.fake_fleet import FakeFleet
from tests.support.fakes import get_expected_delta, make_fake_signature
from tests.support.mqtt_client import MqttTestClient
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import wait_until


def run_single_client(fleet, *arguments, **options):
    coordinator, client = fleet.start_coordinator(*arguments), fleet.start_client("a", *arguments, **options)
    client.assert_success()
    coordinator.assert_success()
    fleet.assert_uninterrupted_result("a")
    return client.output + coordinator.output


@pytest.mark.parametrize(
    ("config_line", "size"),
    [("max_packet_size 131072", 11_250_000), ("max_packet_size 16000", 100_000), ("message_size_limit 4000", 10_000)],
)
def test_transfer_completes_when_broker_limits_message_size(tmp_path, config_line, size):
    with (
        Mosquitto(tmp_path, config_line) as broker,
        FakeFleet(tmp_path, broker.url, size=size, count=1, min_clients=1, silence_s=20) as fleet,
    ):
        run_single_client(fleet)


def test_client_error_names_size_limit_when_limit_is_below_minimum_chunk(tmp_path):
    with (
        Mosquitto(tmp_path, "message_size_limit 480") as broker,
        FakeFleet(tmp_path, broker.url, count=1, min_clients=1, silence_s=20) as fleet,
    ):
        fleet.start_coordinator()
        assert "message size limit" in fleet.start_client("a", "--timeout", "32").assert_failure()


def test_transfer_retries_missing_chunks_when_broker_drops_messages(tmp_path):
    with (
        Mosquitto(tmp_path, "max_queued_messages 10", "max_inflight_messages 1") as broker,
        TcpProxy(broker.port, 8_000_000) as proxy,
        FakeFleet(tmp_path, broker.url, size=1_500_000, count=1, min_clients=4) as fleet,
    ):
        coordinator = fleet.start_coordinator(url=proxy.url)
        for client in [fleet.start_client(client_id) for client_id in "abcd"]:
            client.assert_success()
        coordinator.assert_success()
        fleet.assert_uninterrupted_result(*"abcd")


def test_connection_stays_open_when_training_exceeds_keepalive(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, count=1, min_clients=1) as fleet:
        output = run_single_client(fleet, "--keepalive", "2", train_s=20)
    assert output.count("connected to") == 2
    assert "timed out" not in output


def test_upload_resends_only_missing_chunks_after_reconnect(tmp_path, mosquitto):
    with (
        TcpProxy(mosquitto.port, 50_000) as proxy,
        FakeFleet(tmp_path, mosquitto.url, size=120_000, count=1, min_clients=1, silence_s=20) as fleet,
    ):
        coordinator, client = fleet.start_coordinator(), fleet.start_client("a", url=proxy.url)
        upload_size = len(encode_snapshot(make_fake_signature(120_000)[:1], {"w": get_expected_delta("a", 1, 120_000)}))
        wait_until(lambda: proxy.bytes_up > upload_size / 2)
        proxy.disconnect()
        client.wait_for_output("trying again")
        proxy.reconnect()
        coordinator.wait_for_output("round 1/1")
        assert upload_size < proxy.bytes_up < upload_size + 70_000


def test_run_completes_despite_broker_restart_and_malformed_messages(tmp_path, mosquitto):
    with FakeFleet(tmp_path, mosquitto.url, count=4) as fleet:
        coordinator = fleet.start_coordinator()
        clients = [fleet.start_client(client_id, train_s=0.5, hold=fleet.last_round_hold) for client_id in "ab"]
        coordinator.wait_for_output("round 1/4")
        mosquitto.kill()
        wait_until(lambda: fleet.get_run_status()["broker_problem"])
        assert "Device states are stale" in fleet.start("fedbn-coordinator", "status").assert_success()
        mosquitto.start()
        wait_until(lambda: fleet.get_run_status()["broker_problem"] is None)
        coordinator.wait_for_output("round 2/4")
        with MqttTestClient(mosquitto.url) as publisher:
            publisher.wait_for_connect()
            for topic in ("all", "to/a", "from/a", "from/", "from/\u202e bad id"):
                for malformed_payload in (b"", b"\x01", b"\x01\xc1", b"{}", bytes(1_000_000)):
                    publisher.publish(f"fedbn/default/{topic}", malformed_payload)
            coordinator.wait_for_output("ignoring a message")
        fleet.release_last_round()
        for process in (*clients, coordinator):
            process.assert_success()
        assert coordinator.output.count("ignoring a message") == 1
        fleet.assert_uninterrupted_result("a", "b")


def test_timeout_and_sigint_end_processes_when_broker_is_suspended(tmp_path, mosquitto):
    with TcpProxy(mosquitto.port, 1_000_000) as proxy, FakeFleet(tmp_path, proxy.url, size=3_000_000) as fleet:
        coordinator = fleet.start_coordinator()
        waiting_client, timeout_client = fleet.start_client("a"), fleet.start_client("b", "--timeout", "6")
        for client in (waiting_client, timeout_client):
            client.wait_for_output("round 1: 4 steps")
        mosquitto.suspend()
        assert "timed out after 6 s" in timeout_client.assert_failure()
        for process in (waiting_client, coordinator):
            assert process.kill(signal.SIGINT) == 130
            assert "Traceback" not in process.output


def test_client_error_names_cause_of_each_connection_failure(tmp_path):
    password_path, acl_path = tmp_path / "passwords", tmp_path / "acl"
    password_path.write_text("admin:one\nreader:two\n")
    subprocess.run([find_executable("mosquitto_passwd"), "-U", password_path], check=True)
    acl_path.write_text("user admin\ntopic readwrite #\nuser reader\ntopic read #\n")
    for name, password in (("admin", "one"), ("reader", "two"), ("wrong", "hunter2")):
        (tmp_path / name).write_text(password)

    def make_login_arguments(user, password_file=None):
        return ["--username", user, "--password-file", tmp_path / (password_file or user)]

    with (
        Mosquitto(
            tmp_path, "allow_anonymous false", f"password_file {password_path}", f"acl_file {acl_path}"
        ) as broker,
        FakeFleet(tmp_path, broker.url) as fleet,
    ):
        fleet.start_coordinator(*make_login_arguments("admin")).wait_for_output("connected to")
        clients_by_expected_error = {
            "password": fleet.start_client("a", *make_login_arguments("admin", "wrong")),
            "ACL lets this device write fedbn/default/from/b": fleet.start_client(
                "b", *make_login_arguments("reader"), "--timeout", "6"
            ),
            "this broker has the run 'default'": fleet.start_client(
                "c", *make_login_arguments("admin"), "--run", "defualt", "--timeout", "6"
            ),
            "127.0.0.1": fleet.start_client("d", url=f"mqtt://127.0.0.1:{find_free_port()}"),
        }
        for expected_error, client in clients_by_expected_error.items():
            assert expected_error in client.assert_failure()
            assert "hunter2" not in client.output
