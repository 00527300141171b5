"""Maps connection failures to `Disconnected` events, each with a one-line reason and remedy."""

import errno
import socket
import ssl
import time

from paho.mqtt.client import WebsocketConnectionError

from fedbn.broker.address import BrokerAddress
from fedbn.broker.events import Disconnected
from fedbn.broker.settings import BrokerSettings

# OpenSSL's X509_V_ERR_* codes.
_NOT_YET_VALID_CODE = 9
_EXPIRED_CODE = 10
_HOST_MISMATCH_CODES = (62, 64)
_UNKNOWN_ISSUER_CODES = (2, 7, 18, 19, 20, 21)


class ConnectionDiagnostics:
    def __init__(self, address: BrokerAddress, settings: BrokerSettings) -> None:
        self._address = address
        self._settings = settings

    def diagnose_connect_error(self, error: Exception | None) -> Disconnected:
        """Diagnose an `error` that occurred before CONNACK. `None` means that the broker's reply was malformed."""
        address = self._address
        if isinstance(error, ssl.SSLCertVerificationError):
            return self._diagnose_certificate_error(error)
        if isinstance(error, ssl.SSLError) and (
            event := self._diagnose_tls_alert(getattr(error, "reason", None) or "")
        ):
            return event
        if isinstance(error, socket.gaierror):
            return Disconnected(
                f"cannot resolve the host {address.host}: check its spelling and your DNS, or use its IP address",
                is_transient=error.errno == socket.EAI_AGAIN,
            )
        if isinstance(error, ConnectionRefusedError):
            return Disconnected(f"{address} refused the connection: start the broker, or check its host and port")
        if isinstance(error, WebsocketConnectionError):
            return Disconnected(f"{address} failed the WebSocket handshake: check the URL's scheme, port and path")
        if isinstance(error, TimeoutError):
            return Disconnected(f"the connection to {address} timed out: check the broker, its port and any firewall")
        if isinstance(error, OSError) and error.errno in (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN):
            return Disconnected(f"there is no route to {address}: check this machine's network", is_transient=True)
        if isinstance(error, ConnectionError | ssl.SSLEOFError | ssl.SSLZeroReturnError):
            return self._diagnose_eof()
        if isinstance(error, OSError):
            return Disconnected(f"cannot connect to {address} ({error}): see the broker's log")
        return Disconnected(f"{address} sent a reply that is not valid MQTT 3.1.1: check its scheme and port")

    def diagnose_connack(self, reason_name: str) -> Disconnected:
        """Diagnose a failed CONNACK. `reason_name` is paho's name for its return code."""
        address, settings = self._address, self._settings
        if reason_name == "Server unavailable":
            return Disconnected(f"{address} is unavailable: wait, or see the broker's log", is_transient=True)
        if reason_name == "Client identifier not valid":
            # MQTT 3.1.1 has no return code for an excessive keepalive, so Mosquitto reuses this one.
            reason = (
                f"{address} rejected the keepalive of {settings.keepalive_s} s or the client id: "
                "set --keepalive to at most the broker's max_keepalive"
            )
        elif settings.username is not None:
            reason = (
                f"{address} rejected the password of user {settings.username!r}: "
                "check --username, and FEDBN_PASSWORD or --password-file"
            )
        else:
            reason = (
                f"{address} requires authentication: "
                "pass --username with FEDBN_PASSWORD or --password-file, or --credentials"
            )
        return Disconnected(reason, is_permanent=True)

    def diagnose_denied_subscription(self, denied_topics: list[str]) -> Disconnected:
        # Transient, because a cluster also refuses subscriptions temporarily after it loses a node.
        return Disconnected(
            f"{self._address} refused a subscription to {', '.join(denied_topics)}: "
            "if this persists, allow it in the ACL",
            is_transient=True,
        )

    def diagnose_connection_loss(self, *, timed_out: bool) -> Disconnected:
        failure = "stopped responding" if timed_out else "closed the connection"
        reason = f"{self._address} {failure}: if this repeats, check the network and the broker's log"
        return Disconnected(reason, is_transient=True)

    def _diagnose_eof(self) -> Disconnected:
        # Not permanent: a broker that is shutting down, or a cluster without a leader, also causes an EOF.
        scheme = self._address.scheme
        if self._address.uses_tls:
            remedy = f"if that port has no TLS, use {scheme.removesuffix('s')}://"
        else:
            remedy = f"if that port expects TLS, use {scheme}s:// with --credentials or --ca-file"
        return Disconnected(
            f"{self._address} closed the connection during the handshake: {remedy}; otherwise see the broker's log"
        )

    def _diagnose_certificate_error(self, error: ssl.SSLCertVerificationError) -> Disconnected:
        subject = f"the certificate of {self._address}"
        system_time = f"the system time is {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}"
        if error.verify_code == _NOT_YET_VALID_CODE:
            return Disconnected(
                f"{subject} is not yet valid, and {system_time}: set the clock, or wait for NTP", is_transient=True
            )
        if error.verify_code == _EXPIRED_CODE:
            return Disconnected(
                f"{subject} has expired, and {system_time}: renew it, or set the clock", is_transient=True
            )
        if error.verify_code in _HOST_MISMATCH_CODES:
            reason = (
                f"{subject} does not match the host {self._address.host}: "
                "use a host that it was issued for, or add this one with 'fedbn-coordinator provision --host'"
            )
        elif error.verify_code in _UNKNOWN_ISSUER_CODES:
            reason = (
                f"{subject} is not signed by {self._settings.ca_file or 'a CA that this system trusts'}: "
                "pass this broker's --credentials or --ca-file"
            )
        else:
            reason = f"{subject} failed verification ({error.verify_message}): reissue it, or its CA's certificate"
        return Disconnected(reason, is_permanent=True)

    def _diagnose_tls_alert(self, ssl_reason: str) -> Disconnected | None:
        """Diagnose OpenSSL's `ssl_reason`. Return `None` unless it concerns the protocol or the client certificate."""
        address, cert_file = self._address, self._settings.cert_file
        is_certificate_alert = "ALERT" in ssl_reason and any(
            keyword in ssl_reason for keyword in ("CERTIFICATE", "UNKNOWN_CA", "DECRYPT")
        )
        if ssl_reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            reason = f"{address} does not use TLS: use its TLS port, or {address.scheme.removesuffix('s')}://"
        elif not is_certificate_alert:
            return None
        elif cert_file is None:
            reason = f"{address} requires a client certificate: pass --credentials, or --cert-file and --key-file"
        elif "REVOKED" in ssl_reason:
            reason = f"{address} reports that {cert_file} is revoked: get a new one from 'fedbn-coordinator provision'"
        elif "EXPIRED" in ssl_reason:
            reason = f"{address} reports that {cert_file} has expired: renew it, or set the broker's clock"
        else:
            reason = f"{address} does not accept {cert_file}: use a client certificate from this broker's CA"
        return Disconnected(reason, is_permanent=True)
