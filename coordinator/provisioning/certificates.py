"""A fleet's private certificate authority.

Every certificate is valid from 1970 and never expires, because a board without an RTC battery boots with an incorrect
clock, and certificates cannot be renewed on a remote client. Revocation replaces expiry.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedbn.privacy.identity import AUTHORITY_NAME_PREFIX

_NOT_VALID_BEFORE = datetime(1970, 1, 1, tzinfo=timezone.utc)
_NOT_VALID_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=timezone.utc)  # RFC 5280's "no expiration date"
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def from_pem(cls, certificate_pem: bytes, key_pem: bytes) -> "KeyPair":
        certificate = x509.load_pem_x509_certificate(certificate_pem)
        key = serialization.load_pem_private_key(key_pem, password=None)
        if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != certificate.public_key():
            raise ValueError("the private key does not match the certificate")
        return cls(certificate, key)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def create_authority() -> KeyPair:
    # With a unique name, another fleet's certificate fails as 'unknown CA' instead of as an invalid signature.
    return _create_key_pair(None, AUTHORITY_NAME_PREFIX + secrets.token_hex(4), [])


def issue_client_certificate(authority: KeyPair, common_name: str) -> KeyPair:
    """Issue a certificate for client authentication only, so that a stolen key cannot impersonate the broker."""
    return _create_key_pair(authority, common_name, [x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])])


def issue_broker_certificate(authority: KeyPair, hosts: Sequence[str]) -> KeyPair:
    usage = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    return _create_key_pair(
        authority, "fedbn-edge broker", [usage, x509.SubjectAlternativeName(map(_make_subject_alt_name, hosts))]
    )


def build_revocation_list(authority: KeyPair, serial_numbers: Iterable[int]) -> bytes:
    entries = [x509.RevokedCertificateBuilder(serial, _NOT_VALID_BEFORE).build() for serial in serial_numbers]
    builder = x509.CertificateRevocationListBuilder(
        authority.certificate.subject, _NOT_VALID_BEFORE, _NOT_VALID_AFTER, [], entries
    )
    key_identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key())
    return builder.add_extension(key_identifier, critical=False).sign(authority.key, hashes.SHA256()).public_bytes(_PEM)


def _create_key_pair(authority: KeyPair | None, common_name: str, extensions: list[x509.ExtensionType]) -> KeyPair:
    """Generate a key and a certificate signed by `authority`, or a self-signed CA certificate if that is `None`."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
    issuer, signing_key = (authority.certificate.subject, authority.key) if authority else (subject, key)
    is_ca = authority is None
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), _NOT_VALID_BEFORE, _NOT_VALID_AFTER
        )
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
    )
    # Python 3.13 enables VERIFY_X509_STRICT, which requires both key identifiers.
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
        *extensions,
    ):
        builder = builder.add_extension(extension, critical=False)
    return KeyPair(builder.sign(signing_key, hashes.SHA256()), key)


def _make_subject_alt_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
