"""The subprocess of `embedded_broker`: runs amqtt on an inherited socket until standard input closes."""

import asyncio
import functools
import logging
import os
import socket
import sys

from amqtt.broker import Broker

_BROKER_CONFIG = {
    "listeners": {"default": {"type": "external"}},
    "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
}


async def _run_broker(listener: socket.socket) -> None:
    broker = Broker(_BROKER_CONFIG)
    await broker.start()
    on_client = functools.partial(broker.stream_connected, listener_name="default")
    await asyncio.start_server(on_client, sock=listener, backlog=socket.SOMAXCONN)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # returns on any exit of the parent, including SIGKILL
    os._exit(0)  # there is no state to persist, and amqtt's shutdown would wait for every client


if __name__ == "__main__":
    logging.disable()  # amqtt logs a traceback for each client that disconnects
    # asyncio disables Nagle's algorithm only if the socket's `proto` is IPPROTO_TCP.
    asyncio.run(_run_broker(socket.socket(proto=socket.IPPROTO_TCP, fileno=int(sys.argv[1]))))
