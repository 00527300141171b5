"""A fake broker on loopback, for failure modes that the installed brokers cannot be configured to produce."""

import contextlib
import socket
import threading


def make_connack(return_code=0):
    return lambda request: bytes([0x20, 2, 0, return_code])


def make_suback(return_code=0):
    return lambda request: bytes([0x90, 3, *request[2:4], return_code])


@contextlib.contextmanager
def run_scripted_broker(*scripts):
    """Yield the broker's URL. Each connection runs the next of `scripts`, and the last script repeats.

    A script is a list of functions that map a request packet to its reply. Further packets get no reply.
    """

    def serve_connections():
        for index in range(1000):
            with contextlib.suppress(OSError), listener.accept()[0] as client:
                for build_reply in scripts[min(index, len(scripts) - 1)]:
                    client.sendall(build_reply(client.recv(4096)))
                while client.recv(4096):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connections, daemon=True).start()
        yield f"mqtt://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
