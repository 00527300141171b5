"""End-to-end authentication of the messages between the coordinator and a client, so that a broker cannot forge them.

A signed payload is `_SIGNED_PREFIX` followed by an `_Envelope`. The signature covers the topic, and therefore the run's
name, the client id and the direction. A directive also names its recipient's nonce, so an old one is ignored.
An old status can be replayed while its client is offline, but its reply belongs to no current request.

A certificate is larger than most messages, so it is omitted while the peer is known to have it. A client includes it
unless its previous message was answered. The coordinator includes its own while that client does.
"""

from typing import NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from fedbn.limits import MAX_MESSAGE_BYTES
from fedbn.privacy.identity import COORDINATOR_NAME, AuthenticationError, Identity, verify_signature
from fedbn.protocol import PROTOCOL_VERSION, Message, ProtocolError, Publish, decode_message, encode_message

_SIGNED_PREFIX = bytes([PROTOCOL_VERSION | 0x80])


class _Envelope(NamedTuple):
    payload: bytes
    signature: bytes
    certificate: bytes


class Channel:
    """With an `identity`, it signs every message and accepts only signed ones. Without one, it ignores signatures."""

    def __init__(self, identity: Identity | None, *, is_coordinator: bool) -> None:
        self._identity, self._is_coordinator = identity, is_coordinator
        self._keys_by_peer: dict[str, ec.EllipticCurvePublicKey] = {}
        self._peers_with_certificate: set[str] = set()  # those that are known to have `identity.certificate`

    def encode_message(self, topic: str, message: Message, recipient: str) -> Publish:
        payload = encode_message(message)
        if self._identity is None:
            return Publish(topic, payload)
        certificate = b"" if recipient in self._peers_with_certificate else self._identity.certificate_der
        if not self._is_coordinator:
            self._peers_with_certificate.clear()
        envelope = _Envelope(payload, self._identity.sign_message(_get_signed_bytes(topic, payload)), certificate)
        return Publish(topic, _SIGNED_PREFIX + msgspec.msgpack.encode(envelope))

    def decode_message(self, topic: str, payload: bytes, sender: str) -> Message:
        """Return the message in `payload`. Raises `ProtocolError` if it is invalid, or `sender` has not signed it."""
        envelope = _decode_envelope(payload)
        message = decode_message(envelope.payload)
        if self._identity is not None:
            try:
                self._verify_envelope(self._identity, topic, envelope, sender)
            except AuthenticationError as error:
                raise ProtocolError(
                    f"{error}; start serve and every device with --credentials from one 'provision' directory"
                ) from error
        return message

    def _verify_envelope(self, identity: Identity, topic: str, envelope: _Envelope, sender: str) -> None:
        if not envelope.signature:
            raise AuthenticationError("it is not signed")
        if self._is_coordinator and sender == COORDINATOR_NAME:
            raise AuthenticationError(f"'{sender}' is not a client id")
        if envelope.certificate:
            key = identity.verify_certificate(envelope.certificate, sender)
        elif sender in self._keys_by_peer:
            key = self._keys_by_peer[sender]
        else:
            raise MissingCertificateError
        verify_signature(key, envelope.signature, _get_signed_bytes(topic, envelope.payload))
        self._keys_by_peer[sender] = key
        if self._is_coordinator and envelope.certificate:
            self._peers_with_certificate.discard(sender)
        else:
            self._peers_with_certificate.add(sender)


class MissingCertificateError(ProtocolError):
    """The sender assumed that this process has its certificate. This is normal after a restart, and a retry has it."""


def _decode_envelope(payload: bytes) -> _Envelope:
    if not payload.startswith(_SIGNED_PREFIX) or len(payload) > MAX_MESSAGE_BYTES:
        return _Envelope(payload, b"", b"")
    try:
        return msgspec.msgpack.decode(memoryview(payload)[1:], type=_Envelope)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"the signed payload is malformed ({error!a:.160})") from error


def _get_signed_bytes(topic: str, payload: bytes) -> bytes:
    return msgspec.msgpack.encode(("fedbn-edge message", topic, payload))
