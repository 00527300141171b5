"""A loopback TCP proxy that counts bytes, limits bandwidth and drops connections."""

import contextlib
import socket
import threading
import time


class TcpProxy:
    """Forwards `port` to `target_port`, starting at construction.

    `bytes_up` counts bytes toward `target_port`. `bytes_per_s` limits each direction of each connection.
    """

    def __init__(self, target_port, bytes_per_s=None):
        self.bytes_up = self.bytes_down = 0
        self._target_port, self._bytes_per_s = target_port, bytes_per_s
        self._lock = threading.Lock()
        self._sockets = []
        self._is_disconnected = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def disconnect(self):
        """Drop all open connections, and every new one until `reconnect` is called."""
        with self._lock:
            self._is_disconnected = True
            _shutdown_sockets(*self._sockets)
            self._sockets.clear()

    def reconnect(self):
        self._is_disconnected = False

    def close(self):
        self.disconnect()
        _shutdown_sockets(self._listener)
        self._listener.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._handle_connection, args=(client,), daemon=True).start()

    def _handle_connection(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as server:
            with self._lock:
                if self._is_disconnected:
                    return
                self._sockets += [client, server]
            downlink = threading.Thread(target=self._forward_bytes, args=(server, client, "bytes_down"), daemon=True)
            downlink.start()
            self._forward_bytes(client, server, "bytes_up")
            downlink.join()

    def _forward_bytes(self, source, destination, counter_name):
        block_size = max(1, int(self._bytes_per_s / 50)) if self._bytes_per_s else 1 << 18
        with contextlib.suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while block := source.recv(block_size):
                if hasattr(socket, "TCP_QUICKACK"):  # delayed ACKs would add latency that a direct connection lacks
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                if self._bytes_per_s:
                    time.sleep(len(block) / self._bytes_per_s)
                with self._lock:
                    setattr(self, counter_name, getattr(self, counter_name) + len(block))
                destination.sendall(block)
        _shutdown_sockets(source, destination)


def _shutdown_sockets(*sockets):
    for open_socket in sockets:
        with contextlib.suppress(OSError):
            open_socket.shutdown(socket.SHUT_RDWR)
