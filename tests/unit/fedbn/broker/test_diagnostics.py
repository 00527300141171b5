"""Each connection failure has a distinct one-line reason, and is classified as permanent, transient or neither."""

import socket
import subprocess
from datetime import datetime, timedelta, timezone

import pytest

from coordinator.provisioning import certificates
from coordinator.provisioning.fleet import provision_fleet
from fedbn.broker import session
from fedbn.broker.events import Connected
from tests.support.brokers import Mosquitto, find_executable, find_free_port
from tests.support.mqtt_client import MqttTestClient, get_first_event
from tests.support.provisioned import ProvisionedMosquitto
from tests.support.scripted_broker import make_connack, make_suback, run_scripted_broker


@pytest.fixture(scope="module")
def tls_broker(tmp_path_factory):
    broker = ProvisionedMosquitto(tmp_path_factory.mktemp("fleet"), "pi")
    with broker:
        yield broker


@pytest.fixture(scope="module")
def other_fleet_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("other")
    provision_fleet(output_directory, ["pi"], hosts=["127.0.0.1"])
    return output_directory


def assert_disconnected(event, expected_text, *, is_permanent=False, is_transient=False):
    assert expected_text in event.reason
    assert "\n" not in event.reason
    assert (event.is_permanent, event.is_transient) == (is_permanent, is_transient)


def test_diagnostics_report_failed_authentication_without_leaking_password(tmp_path, caplog):
    caplog.set_level("DEBUG")
    subprocess.run(
        [find_executable("mosquitto_passwd"), "-c", "-b", tmp_path / "users", "user1", "correct-secret"], check=True
    )
    with Mosquitto(tmp_path, "allow_anonymous false", f"password_file {tmp_path}/users") as broker:
        rejection = get_first_event(broker.url, username="user1", password="wrong-secret")
        assert_disconnected(rejection, "rejected the password of user 'user1'", is_permanent=True)
        assert_disconnected(get_first_event(broker.url), "requires authentication", is_permanent=True)
        assert get_first_event(broker.url, username="user1", password="correct-secret").url == broker.url
    assert "secret" not in rejection.reason + caplog.text


def test_connection_warns_when_password_is_sent_in_plaintext(caplog):
    # The context is never entered, so no connection is attempted.
    MqttTestClient("mqtt://hub.example", username="user1", password="secret")
    assert "the password is sent in plaintext" in caplog.text


def test_diagnostics_report_unknown_ca(tls_broker, other_fleet_directory):
    assert_disconnected(
        get_first_event(tls_broker.url, credentials=other_fleet_directory / "pi"),
        f"not signed by {other_fleet_directory}",
        is_permanent=True,
    )
    assert_disconnected(
        get_first_event(tls_broker.url), "not signed by a CA that this system trusts", is_permanent=True
    )


def test_connection_accepts_ca_without_key_usage_and_still_verifies_host(tmp_path):
    def run_openssl(arguments):
        subprocess.run([find_executable("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)

    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    (tmp_path / "extensions").write_text("subjectAltName=IP:127.0.0.1")
    run_openssl(f"req -x509 -extensions v3_ca {key_options} -subj /CN=CA -keyout ca.key -out ca.crt")
    run_openssl(f"req -new {key_options} -subj /CN=broker -keyout broker.key -out broker.csr")
    run_openssl("x509 -req -in broker.csr -CA ca.crt -CAkey ca.key -set_serial 1 -extfile extensions -out broker.crt")
    with Mosquitto(tmp_path, f"certfile {tmp_path}/broker.crt", f"keyfile {tmp_path}/broker.key") as broker:
        url = f"mqtts://127.0.0.1:{broker.port}"
        assert get_first_event(url, ca_file=tmp_path / "ca.crt") == Connected(url)
        event = get_first_event(url.replace("127.0.0.1", "localhost"), ca_file=tmp_path / "ca.crt")
        assert_disconnected(event, "does not match the host", is_permanent=True)


def test_diagnostics_report_host_mismatch(tls_broker):
    event = get_first_event(f"localhost:{tls_broker.port}", credentials=tls_broker.output_directory / "pi")
    assert_disconnected(event, "does not match the host localhost", is_permanent=True)


def test_diagnostics_report_client_certificate_from_other_ca(tls_broker, other_fleet_directory):
    event = get_first_event(
        tls_broker.url, credentials=other_fleet_directory / "pi", ca_file=tls_broker.output_directory / "pi/ca.crt"
    )
    assert_disconnected(event, "does not accept", is_permanent=True)


def test_diagnostics_report_scheme_mismatch(tls_broker, mosquitto):
    assert_disconnected(
        get_first_event(f"mqtt://127.0.0.1:{tls_broker.port}"), "if that port expects TLS, use mqtts://"
    )
    assert_disconnected(get_first_event(f"mqtts://127.0.0.1:{mosquitto.port}"), "if that port has no TLS, use mqtt://")
    assert_disconnected(get_first_event(f"ws://127.0.0.1:{mosquitto.port}"), "failed the WebSocket handshake")


def test_diagnostics_report_refused_connection():
    assert_disconnected(get_first_event(f"127.0.0.1:{find_free_port()}"), "refused the connection: start the broker")


@pytest.mark.parametrize(("code", "is_transient"), [(socket.EAI_NONAME, False), (socket.EAI_AGAIN, True)])
def test_diagnostics_report_unresolvable_host(monkeypatch, code, is_transient):
    def raise_lookup_error(*_):
        raise socket.gaierror(code, "no such name")

    monkeypatch.setattr(socket, "getaddrinfo", raise_lookup_error)  # so that no query leaves this machine
    assert_disconnected(
        get_first_event("hub.invalid"), "cannot resolve the host hub.invalid", is_transient=is_transient
    )


@pytest.mark.parametrize(
    ("constant", "offset_days", "expected_text"),
    [("_NOT_VALID_BEFORE", 3, "is not yet valid"), ("_NOT_VALID_AFTER", -3, "has expired")],
)
def test_certificate_validity_error_is_transient_and_retried(
    tmp_path, monkeypatch, constant, offset_days, expected_text
):
    broker = ProvisionedMosquitto(tmp_path / "fleet", "pi")

    def renew_broker_certificate():
        (broker.output_directory / "broker/cert.crt").unlink()
        provision_fleet(broker.output_directory, [])

    with monkeypatch.context() as patch:
        patch.setattr(certificates, constant, datetime.now(timezone.utc) + timedelta(offset_days))
        renew_broker_certificate()
    with broker, MqttTestClient(credentials=broker.output_directory / "pi") as client:
        assert_disconnected(client.wait_for_event(), f"{expected_text}, and the system time is", is_transient=True)
        renew_broker_certificate()
        broker.restart()
        client.wait_for_connect()


@pytest.mark.parametrize(
    ("script", "expected_text", "expected_flags"),
    [
        # Mosquitto returns this code from 2.0.12 on; older versions do not apply max_keepalive to MQTT 3.1.1.
        ([make_connack(2)], "set --keepalive to at most the broker's max_keepalive", {"is_permanent": True}),
        ([make_connack(3)], "is unavailable", {"is_transient": True}),
        ([make_connack(1)], "is not valid MQTT 3.1.1", {}),
        ([lambda _: b"SSH-2.0-OpenSSH_9.2\r\n" * 8], "is not valid MQTT 3.1.1", {}),
        ([lambda _: b"\x30\x05\x00\x02\xff\xfe!"], "is not valid MQTT 3.1.1", {}),
    ],
)
def test_connection_recovers_after_rejection_or_malformed_reply(script, expected_text, expected_flags):
    with run_scripted_broker(script, [make_connack(), make_suback()]) as url, MqttTestClient(url) as client:
        assert_disconnected(client.wait_for_event(), expected_text, **expected_flags)
        client.wait_for_connect()


@pytest.mark.parametrize(("scheme", "script"), [("mqtt", []), ("mqtts", []), ("mqtt", [make_connack()])])
def test_handshake_times_out_when_broker_does_not_reply(monkeypatch, scheme, script):
    monkeypatch.setattr(session, "HANDSHAKE_TIMEOUT_S", 0.1)
    with run_scripted_broker(script) as url:
        assert_disconnected(get_first_event(url.replace("mqtt", scheme), keepalive_s=3), "timed out")
