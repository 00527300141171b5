"""Messages that a broker forges, alters or redirects."""

import io

import pytest

from coordinator.provisioning.certificates import create_authority
from coordinator.rounds.state_machine import CoordinatorStateMachine
from edge_client.rounds.state_machine import ClientStateMachine
from fedbn.privacy.channel import Channel, MissingCertificateError
from fedbn.protocol import ProtocolError, Status, decode_message, encode_message
from tests.support.fakes import make_fake_task, make_server_state
from tests.support.identities import make_identity

AUTHORITY = create_authority()
STATUS = Status(run_id="", nonce="1", sequence=1, activity="idle")
UPLINK, DOWNLINK = "fedbn/default/from/a", "fedbn/default/to/a"


def make_channel(name, authority=AUTHORITY):
    return Channel(make_identity(authority, name), is_coordinator=name == "coordinator")


def make_coordinator(identity):
    return CoordinatorStateMachine(make_server_state(make_fake_task(), 10), io.BytesIO(), "0", 0, identity=identity)


def get_first_directive(client, coordinator):
    (status,) = client.handle_connect(0)
    (directive,) = coordinator.handle_message(*status, 0)
    return directive


def test_client_accepts_only_directive_that_coordinator_signed():
    client = ClientStateMachine("default", "a", "1", 0, identity=make_identity(AUTHORITY, "a"))
    signed = get_first_directive(client, make_coordinator(make_identity(AUTHORITY, "coordinator")))
    directive = Channel(None, is_coordinator=False).decode_message(*signed, "coordinator")
    forgeries = [
        (DOWNLINK, encode_message(directive)),
        ("fedbn/default/all", encode_message(directive)),
        ("fedbn/default/to/b", signed.payload),
        (DOWNLINK, signed.payload.replace(directive.manifest_key.encode(), b"0" * 16)),
        make_channel("b").encode_message(DOWNLINK, directive, "a"),
        make_channel("coordinator", create_authority()).encode_message(DOWNLINK, directive, "a"),
    ]
    for topic, payload in forgeries:
        client.handle_message(topic, payload, 0)
        assert client.directive is None
    client.handle_message(*signed, 0)
    assert client.directive == directive


def test_client_names_cause_when_coordinator_has_no_credentials():
    client = ClientStateMachine("default", "a", "1", 0, identity=make_identity(AUTHORITY, "a"))
    client.handle_message(*get_first_directive(client, make_coordinator(None)), 0)
    assert "it is not signed; start serve and every device with --credentials" in client.describe_wait(0)


@pytest.mark.parametrize(
    ("sender", "topic", "expected_message"),
    [
        (Channel(None, is_coordinator=False), UPLINK, "it is not signed"),
        (make_channel("b"), UPLINK, "was not issued for 'a'"),
        (make_channel("a", create_authority()), UPLINK, "not from this fleet's CA"),
        (make_channel("coordinator"), "fedbn/default/from/coordinator", "is not a client id"),
    ],
)
def test_coordinator_logs_and_ignores_status_that_client_did_not_sign(sender, topic, expected_message, caplog):
    coordinator = make_coordinator(make_identity(AUTHORITY, "coordinator"))
    assert coordinator.handle_message(*sender.encode_message(topic, STATUS, "coordinator"), 0) == []
    assert not coordinator.client_manager.clients
    assert expected_message in caplog.text


def test_certificates_are_omitted_until_message_is_unanswered():
    client, coordinator = make_channel("a"), make_channel("coordinator")

    def exchange_messages(coordinator):
        request = client.encode_message(UPLINK, STATUS, "coordinator")
        assert coordinator.decode_message(*request, "a") == STATUS
        reply = coordinator.encode_message(DOWNLINK, STATUS, "a")
        assert client.decode_message(*reply, "coordinator") == STATUS
        return [len(item.payload) - len(encode_message(STATUS)) for item in (request, reply)]

    assert min(exchange_messages(coordinator)) > 400
    assert max(exchange_messages(coordinator)) < 85
    restarted = make_channel("coordinator")  # with a replaced certificate
    with pytest.raises(MissingCertificateError):
        exchange_messages(restarted)
    assert min(exchange_messages(restarted)) > 400


def test_every_truncated_or_altered_payload_is_rejected():
    payload = make_channel("a").encode_message(UPLINK, STATUS, "coordinator").payload
    coordinator = make_channel("coordinator")
    for index in range(len(payload)):
        altered = payload[:index] + bytes([payload[index] ^ 0x55]) + payload[index + 1 :]
        for invalid_payload in (payload[:index], altered):
            with pytest.raises(ProtocolError):
                coordinator.decode_message(UPLINK, invalid_payload, "a")
    with pytest.raises(ProtocolError):
        decode_message(payload)
