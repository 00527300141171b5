"""Creates the TLS context, which validates the certificate files before the first connection."""

import ssl
from typing import NoReturn

from fedbn.broker.settings import BrokerSettings
from fedbn.errors import FedbnError


def create_tls_context(settings: BrokerSettings) -> ssl.SSLContext:
    """Return a context that verifies the broker's chain and host against `settings.ca_file`, or the system CAs."""
    key_file = settings.key_file or settings.cert_file

    def reject_passphrase() -> NoReturn:
        # Otherwise OpenSSL would prompt, and an unattended device would block indefinitely.
        raise FedbnError(f"{key_file} has a passphrase: remove it with 'openssl pkey -in OLD -out NEW'")

    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise FedbnError(
            f"cannot load {settings.ca_file} ({error.strerror}): expected a CA certificate in PEM"
        ) from error
    if settings.ca_file:
        # From Python 3.13 on, this flag is a default. It rejects a CA without the key usage extension, which the
        # commands in Mosquitto's manual produce. The chain, the validity period and the host are still verified.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if settings.cert_file:
        try:
            context.load_cert_chain(settings.cert_file, key_file, password=reject_passphrase)
        except OSError as error:
            raise FedbnError(
                f"cannot load {settings.cert_file} with the key {key_file} ({error.strerror}): "
                "they must be a matching pair in PEM that this user can read"
            ) from error
    return context
