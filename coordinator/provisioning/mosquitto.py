"""Mosquitto's configuration and ACL for a provisioned fleet.

The generated configuration is compared with `CertificateIndex.config_text`. Any change to its text, including a
comment, makes `provision` rewrite existing mosquitto.conf files and request a broker restart.
"""

from collections.abc import Sequence
from pathlib import Path

from fedbn.broker.address import is_loopback
from fedbn.broker.settings import CA_FILE, CERT_FILE, KEY_FILE
from fedbn.limits import MAX_CLIENTS, MAX_MESSAGE_BYTES
from fedbn.privacy.identity import COORDINATOR_NAME

HOME_ASSISTANT_NAME = "homeassistant"  # the only client that can read other clients' predictions
ACL_FILE = "acl"
CRL_FILE = "revoked.crl"

# Pattern rules let a running broker accept a newly provisioned client without a reload.
ACL = f"""\
# Written by 'fedbn-coordinator provision'. %u is the name in the client's certificate.
# Mosquitto warns that the first two patterns have no %u. That is intended: they apply to every client.
pattern read fedbn/+/all
pattern read homeassistant/status
pattern read fedbn/+/to/%u
pattern write fedbn/+/from/%u
pattern readwrite fedbn/+/echo/%u
pattern readwrite fedbn/+/predictions/%u
pattern write homeassistant/sensor/%u/+/config

user {COORDINATOR_NAME}
topic write fedbn/+/all
topic write fedbn/+/to/+
topic read fedbn/+/from/+

user {HOME_ASSISTANT_NAME}
topic write homeassistant/status
topic read homeassistant/sensor/+/+/config
topic read fedbn/+/predictions/+
"""


def get_owner_name(directory: Path) -> str | None:
    """Return the name of the owner of `directory`, or `None` if its uid has no name, as under `docker run --user`."""
    try:
        return directory.owner()
    except KeyError:
        return None


def render_mosquitto_config(broker_directory: Path, hosts: Sequence[str], port: int) -> str:
    """Return mosquitto.conf. `broker_directory` must be absolute: Mosquitto resolves paths against its own cwd."""
    if all(map(is_loopback, hosts)):
        listeners = sorted({f"{port} {'127.0.0.1' if host == 'localhost' else host}" for host in hosts})
    else:
        listeners = [str(port)]
    owner = get_owner_name(broker_directory)
    user_line = f"user {owner}" if owner else "# That user has no name here, so do not start it as root."
    global_options = f"""\
# Written by 'fedbn-coordinator provision'. Run it with: mosquitto -c THIS_FILE

# Started as root, Mosquitto becomes this user, who can read the key.
{user_line}
allow_anonymous false
acl_file {broker_directory / ACL_FILE}

# The protocol repeats whatever is lost, so the broker keeps nothing.
persistence false
retain_available false
persistent_client_expiration 1h
max_packet_size {2 * MAX_MESSAGE_BYTES}
max_queued_messages {MAX_CLIENTS}
set_tcp_nodelay true
"""
    tls_options = f"""\
cafile {broker_directory / CA_FILE}
certfile {broker_directory / CERT_FILE}
keyfile {broker_directory / KEY_FILE}
crlfile {broker_directory / CRL_FILE}
require_certificate true
use_identity_as_username true
"""
    return global_options + "".join(f"\nlistener {listener}\n{tls_options}" for listener in listeners)
