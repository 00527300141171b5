"""The command-line options of every command that connects to a broker."""

import functools
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from fedbn.broker.settings import DEFAULT_KEEPALIVE_S, BrokerSettings
from fedbn.cli import option

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_broker_option = option(
    "--broker",
    "urls",
    multiple=True,
    metavar="URL",
    help="HOST[:PORT] (TLS, except on loopback), or a mqtt://, mqtts://, ws:// or wss:// URL. Repeat for failover.",
)
_CONNECTION_OPTIONS = (
    option(
        "--credentials",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="A credentials directory from 'fedbn-coordinator provision'. It includes the broker's URL.",
    ),
    option(
        "--ca-file", type=_EXISTING_FILE, help="The CA that signed the broker's certificate.  [default: the system's]"
    ),
    option("--cert-file", type=_EXISTING_FILE, help="A client certificate, in PEM."),
    option("--key-file", type=_EXISTING_FILE, help="The client certificate's key, in PEM."),
    option("--username", help="The broker's user name. Its password is in FEDBN_PASSWORD or --password-file."),
    option("--password-file", type=_EXISTING_FILE, help="A file that contains the password."),
    option(
        "--keepalive",
        "keepalive_s",
        type=int,
        default=DEFAULT_KEEPALIVE_S,
        show_default=True,
        metavar="SECONDS",
        help="The MQTT keepalive.",
    ),
)


def add_connection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator that adds every broker option except the address. `pop_broker_settings` reads their values."""
    for add_option in reversed(_CONNECTION_OPTIONS):
        command = add_option(command)
    return command


def pop_broker_settings(parameters: dict[str, Any]) -> BrokerSettings:
    """Remove `urls` and the connection options from a command's `parameters`, and return them as settings."""
    # There is no --password, because every user of a machine can read a command line.
    if password_file := parameters.pop("password_file"):
        parameters["password"] = password_file.read_text(encoding="utf-8", errors="replace").rstrip("\r\n")
    else:
        parameters["password"] = os.environ.get("FEDBN_PASSWORD") or None
    return BrokerSettings(**{field.name: parameters.pop(field.name) for field in fields(BrokerSettings)})


def broker_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Decorator that adds the broker options and passes them to `command` as one `broker: BrokerSettings`."""

    @functools.wraps(command)
    def invoke_with_settings(*args: Any, **kwargs: Any) -> Any:
        broker = pop_broker_settings(kwargs)
        return command(*args, broker=broker, **kwargs)

    return _broker_option(add_connection_options(invoke_with_settings))
