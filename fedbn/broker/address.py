"""Parsing and formatting of `--broker` addresses."""

from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from fedbn.errors import FedbnError

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}


@dataclass(frozen=True)
class BrokerAddress:
    scheme: str
    host: str
    port: int
    path: str = ""  # WebSocket only; includes the query string

    @property
    def uses_tls(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def uses_websocket(self) -> bool:
        return self.scheme in ("ws", "wss")

    def __str__(self) -> str:
        """Return the URL for logging. The query string is omitted because hosted brokers put access tokens in it."""
        return f"{self.scheme}://{format_host_port(self.host, self.port)}{self.path.partition('?')[0]}"


def parse_address(url: str, *, has_certificates: bool = False) -> BrokerAddress:
    """Parse `url`. Without a scheme it uses TLS, unless the host is loopback and `has_certificates` is false."""
    if "@" in url:
        raise FedbnError(
            "a broker address must not contain a user name or password: "
            "use --username, with the FEDBN_PASSWORD variable or --password-file"
        )
    error_message = (
        f"{url.partition('?')[0]!r} is not a broker address: "
        "expected HOST[:PORT], optionally prefixed by mqtt://, mqtts://, ws:// or wss://"
    )
    try:
        url_parts = urlsplit(url if "://" in url else f"//{url}")
        host, port = url_parts.hostname or "", url_parts.port
        host.encode("idna")  # rejects an empty or overlong label, as the resolver would
    except ValueError:
        raise FedbnError(error_message) from None
    scheme = url_parts.scheme or ("mqtt" if is_loopback(host) and not has_certificates else "mqtts")
    if not host or port == 0 or scheme not in DEFAULT_PORTS:
        raise FedbnError(error_message)
    if scheme in ("ws", "wss"):
        path = (url_parts.path or "/mqtt") + (f"?{url_parts.query}" if url_parts.query else "")
    elif url_parts.path.strip("/") or url_parts.query:
        raise FedbnError(error_message)
    else:
        path = ""
    return BrokerAddress(scheme, host, port or DEFAULT_PORTS[scheme], path)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def format_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
