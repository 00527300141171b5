"""Signatures with the certificates that `fedbn-coordinator provision` issues."""

import logging
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedbn.broker.settings import CA_FILE, BrokerSettings
from fedbn.errors import FedbnError

logger = logging.getLogger(__name__)

COORDINATOR_NAME = "coordinator"  # the common name of its certificate, which has the same issuer as a client's
AUTHORITY_NAME_PREFIX = "fedbn-edge CA "


class AuthenticationError(Exception):
    """A certificate or a signature is invalid."""


@dataclass(frozen=True)
class Identity:
    """One party's certificate and private key, and the CA certificate of its fleet."""

    authority: x509.Certificate
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def certificate_der(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.DER)

    def sign_message(self, message: bytes) -> bytes:
        return self.key.sign(message, ec.ECDSA(hashes.SHA256()))

    def verify_certificate(self, certificate_der: bytes, name: str) -> ec.EllipticCurvePublicKey:
        """Return the certificate's key. Raises `AuthenticationError` unless `authority` issued it for `name`."""
        try:
            certificate = x509.load_der_x509_certificate(certificate_der)
            certificate.verify_directly_issued_by(self.authority)
            usages = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise AuthenticationError("its certificate is not from this fleet's CA") from error
        except x509.ExtensionNotFound:
            usages = x509.ExtendedKeyUsage([])
        key = certificate.public_key()
        # The broker's certificate has the same issuer, but is for server authentication only.
        is_client = x509.ExtendedKeyUsageOID.CLIENT_AUTH in usages
        if _get_name(certificate.subject) != name or not is_client or not isinstance(key, ec.EllipticCurvePublicKey):
            raise AuthenticationError(f"its certificate was not issued for {name!a:.70}")
        return key


def verify_signature(key: ec.EllipticCurvePublicKey, signature: bytes, message: bytes) -> None:
    """Raise `AuthenticationError` unless `signature` is a result of `Identity.sign_message` for `key`."""
    try:
        key.verify(signature, message, ec.ECDSA(hashes.SHA256()))
    except InvalidSignature as error:
        raise AuthenticationError("its signature is invalid") from error


def load_identity(settings: BrokerSettings, name: str) -> Identity | None:
    """Return the identity of `name`, or None unless `provision` issued `settings.cert_file` for that name.

    Any other certificate may be shared by several clients, or have an issuer that also serves other fleets.
    """
    if settings.cert_file is None:
        return None
    try:
        certificate = x509.load_pem_x509_certificate(Path(settings.cert_file).read_bytes())
        if not _get_name(certificate.issuer).startswith(AUTHORITY_NAME_PREFIX):
            return None
        if (certificate_name := _get_name(certificate.subject)) != name:
            logger.warning("messages are not signed, because the certificate is for %r, not %r", certificate_name, name)
            return None
        # `ca_file` can name another CA, for a broker whose own certificate is not from `provision`.
        ca_files = [Path(settings.cert_file).with_name(CA_FILE), settings.ca_file]
        ca_pems = [Path(path).read_bytes() for path in ca_files if path and Path(path).exists()]
        authorities = [item for pem in ca_pems for item in x509.load_pem_x509_certificates(pem)]
        if (authority := next((item for item in authorities if item.subject == certificate.issuer), None)) is None:
            raise FedbnError(
                f"cannot verify messages without the CA of {settings.cert_file}: copy its {CA_FILE} beside it"
            )
        key = serialization.load_pem_private_key(Path(settings.key_file or settings.cert_file).read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise FedbnError(f"cannot load the certificate {settings.cert_file}, its key or its CA: {error}") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedbnError(f"the private key does not match the certificate {settings.cert_file}: copy both again")
    logger.info("signing every message, and accepting only those that this fleet has signed")
    return Identity(authority, certificate, key)


def _get_name(name: x509.Name) -> str:
    return ",".join(str(item.value) for item in name.get_attributes_for_oid(x509.NameOID.COMMON_NAME))
