"""An embedded MQTT broker, so that a single-machine run needs only pip packages.

It listens on loopback only, because amqtt's access control is insufficient for a network. It runs in a subprocess
so that it does not share the GIL with the coordinator.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedbn.broker.address import DEFAULT_PORTS
from fedbn.errors import FedbnError, require_modules

# Run by path: with `-m`, a coordinator.py in the user's working directory would shadow this package.
_BROKER_SCRIPT = Path(__file__).with_name("embedded_broker_process.py")


@contextmanager
def embedded_broker(port: int | None = None) -> Iterator[str]:
    """Yield the URL of a running broker. `port` defaults to 1883, and 0 selects a free port."""
    require_modules("server", "amqtt")
    port = DEFAULT_PORTS["mqtt"] if port is None else port
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise FedbnError(
            f"cannot start a broker on 127.0.0.1:{port} ({os.strerror(error.errno or 0)}): "
            f"if a broker already listens there, use it with --broker 127.0.0.1:{port}"
        ) from error
    with listener:
        url = f"mqtt://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [sys.executable, _BROKER_SCRIPT, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C must not stop the broker before the coordinator has disconnected
        )
    with process:
        try:
            if process.stdout is None or not process.stdout.readline():
                raise FedbnError(
                    "the built-in broker did not start: reinstall amqtt, or specify another broker with --broker"
                )
            yield url
        finally:
            process.kill()
