"""A subclass of paho's client that adds three behaviors for which paho has no option.

It overrides the private `_sock_recv`, `_sock_send` and `_create_socket_connection`, identical in paho 2.1 and 2.2.
"""

import contextlib
import io
import socket
from typing import Any

from paho.mqtt.client import Client

_READ_BUFFER_BYTES = 120_000  # two chunks, and below the threshold at which malloc calls mmap for each read


class BufferedClient(Client):
    """Buffers reads, disables Nagle's algorithm, and records the last socket failure in `socket_error`."""

    socket_error: OSError | None = None
    _read_buffer = io.BytesIO()
    _unread_byte_count = 0

    @property
    def has_unread_input(self) -> bool:
        """Whether `_read_buffer` or OpenSSL's buffer holds input, which `poll` does not report."""
        get_pending_byte_count = getattr(self.socket(), "pending", None)
        return self._unread_byte_count > 0 or bool(get_pending_byte_count and get_pending_byte_count())

    def send_tcp_ack(self) -> None:
        """Bypass the 40 ms delayed ACK. A broker with Nagle's algorithm on sends no small packet until that ACK."""
        stream: Any = self.socket()
        if stream is not None and hasattr(socket, "TCP_QUICKACK"):
            getattr(stream, "_socket", stream).setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _create_socket_connection(self) -> socket.socket:
        stream = super()._create_socket_connection()
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream

    def _sock_recv(self, bufsize: int) -> bytes:
        # paho reads each header byte by byte, and every system call releases the GIL.
        if not self._unread_byte_count:
            try:
                block = super()._sock_recv(_READ_BUFFER_BYTES)
            except BlockingIOError:
                raise
            except OSError as error:
                self.socket_error = error
                raise
            if not block:
                self.socket_error = ConnectionResetError()
            self._read_buffer, self._unread_byte_count = io.BytesIO(block), len(block)
        data = self._read_buffer.read(bufsize)
        self._unread_byte_count -= len(data)
        return data

    def _sock_send(self, buf: Any) -> int:
        try:
            return super()._sock_send(buf)
        except BlockingIOError:
            raise
        except OSError as error:
            self.socket_error = error
            # In TLS 1.3 the broker rejects a client certificate after the handshake. Read the alert with the reason.
            with contextlib.suppress(OSError):
                self._sock_recv(1)
            raise
