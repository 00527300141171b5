"""The read-only HTTP server of `serve --http`."""

import contextlib
import gzip
import io
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from ipaddress import ip_address
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import msgspec
from prometheus_client.exposition import choose_encoder, gzip_accepted

from coordinator.monitoring.history import read_rounds
from coordinator.monitoring.history_csv import write_history_csv
from coordinator.monitoring.prometheus import RunCollector
from coordinator.monitoring.schema import RunStatus
from coordinator.monitoring.status_file import StatusDocument, build_document
from coordinator.monitoring.web.api import build_chart_payload, build_fleet_payload
from fedbn.broker.address import format_host_port, is_loopback
from fedbn.errors import FedbnError

logger = logging.getLogger(__name__)

_STATIC_DIRECTORY = files("coordinator.monitoring.web") / "static"
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/chart.js": ("chart.js", "text/javascript"),
    "/clients.js": ("clients.js", "text/javascript"),
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_PLAIN_TEXT = "text/plain; charset=utf-8"


@contextlib.contextmanager
def serve_status_page(address: str, run_directory: Path, get_status: Callable[[], RunStatus | None]) -> Iterator[str]:
    """Listen on `address`, given as `[HOST:]PORT`, while the context is open. Yield the page's URL."""
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isdecimal() and int(port) < 65536) or "/" in host:
        raise FedbnError(f"--http is {address!r}: expected PORT or HOST:PORT, such as 8080")
    try:
        server = _StatusServer(host, int(port), run_directory, get_status)
    except OSError as error:
        raise FedbnError(f"cannot listen on {address} ({error.strerror}): pass another --http address") from error
    if not is_loopback(host):
        logger.warning("the status page has no authentication: anyone who can reach %s can read it", address)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="http", daemon=True).start()
        try:
            yield f"http://{format_host_port(host, server.server_address[1])}/"
        finally:
            server.shutdown()


class _StatusServer(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, run_directory: Path, get_status: Callable[[], RunStatus | None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.run_directory = run_directory
        self.get_status = get_status
        self._allowed_hosts = {"localhost"}
        if not is_loopback(host):
            hostname = socket.gethostname().lower()
            self._allowed_hosts |= {host.lower(), hostname, f"{hostname}.local"}
        super().__init__((host, port), _RequestHandler)

    def is_allowed_host(self, host_header: str) -> bool:
        """Return whether `host_header` is an IP address or in `_allowed_hosts`. This prevents DNS rebinding."""
        try:
            hostname = urlsplit(f"//{host_header}").hostname or ""
            if hostname not in self._allowed_hosts:
                ip_address(hostname)
        except ValueError:
            return False
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("a request from %s failed", client_address, exc_info=True)


class _RequestHandler(BaseHTTPRequestHandler):
    server: _StatusServer
    timeout = 10

    def do_GET(self) -> None:
        try:
            status_code, content_type, body = self._build_response(self.path.partition("?")[0])
        except FedbnError as error:
            status_code, content_type, body = HTTPStatus.INTERNAL_SERVER_ERROR, _PLAIN_TEXT, str(error).encode()
        headers = {**_SECURITY_HEADERS, "Content-Type": content_type}
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=1), "gzip"
        self.send_response(status_code)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Disable the access log, which would add one line per second for each open page."""

    def _build_response(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        """Return the status code, content type and body for `path`."""
        if not self.server.is_allowed_host(self.headers.get("Host", "")):
            return HTTPStatus.FORBIDDEN, _PLAIN_TEXT, b"Use the IP address, or the host name passed to --http.\n"
        if path in _STATIC_FILES:
            file_name, content_type = _STATIC_FILES[path]
            return HTTPStatus.OK, f"{content_type}; charset=utf-8", (_STATIC_DIRECTORY / file_name).read_bytes()
        status, run_directory = self.server.get_status(), self.server.run_directory
        if status is None:
            return HTTPStatus.SERVICE_UNAVAILABLE, _PLAIN_TEXT, b"The coordinator is starting.\n"
        payload_builders: dict[str, Callable[[], msgspec.Struct]] = {
            "/status.json": lambda: build_document(StatusDocument, status),
            "/fleet.json": lambda: build_fleet_payload(status),
            "/charts.json": lambda: build_chart_payload(run_directory, status),
        }
        if path in payload_builders:
            return HTTPStatus.OK, "application/json", msgspec.json.encode(payload_builders[path]())
        if path == "/history.csv":
            buffer = io.StringIO()
            write_history_csv(run_directory, buffer, by_client=False)
            return HTTPStatus.OK, "text/csv; charset=utf-8", buffer.getvalue().encode()
        if path == "/metrics":
            last_round = None
            with contextlib.suppress(FedbnError):  # the other metrics stay available if the history is corrupt
                last_round = next(read_rounds(run_directory, max_count=1), None)
            encode_metrics, content_type = choose_encoder(self.headers.get("Accept", ""))
            return HTTPStatus.OK, content_type, encode_metrics(RunCollector(status, last_round))
        return HTTPStatus.NOT_FOUND, _PLAIN_TEXT, b"Not found.\n"
