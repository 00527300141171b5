"""The index of issued and revoked certificates, stored as ledger.json.

It is the only authoritative record, because users move credentials directories to other machines.
"""

import re
from collections.abc import Sequence
from ipaddress import ip_address
from typing import Literal

import msgspec

from fedbn.broker.address import DEFAULT_PORTS, format_host_port
from fedbn.errors import FedbnError, suggest_choice
from fedbn.identifiers import validate_name
from fedbn.limits import MAX_CLIENTS
from fedbn.privacy.identity import COORDINATOR_NAME

AUTHORITY_NAME = "authority"
BROKER_NAME = "broker"
_DNS_NAME_PATTERN = re.compile(r"(?=.{1,253}$)[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


class CertificateIndex(msgspec.Struct):
    """Serial numbers are hexadecimal. `config_text` is the last generated mosquitto.conf, kept to detect edits."""

    version: Literal[1] = 1
    hosts: list[str] = msgspec.field(default_factory=list)
    port: int = DEFAULT_PORTS["mqtts"]
    serials_by_name: dict[str, str] = msgspec.field(default_factory=dict, name="issued")
    revoked_serials: list[str] = msgspec.field(default_factory=list, name="revoked")
    config_text: str = msgspec.field(default="", name="config")

    @property
    def url(self) -> str:
        return f"mqtts://{format_host_port(self.hosts[0], self.port)}"

    def add_hosts(self, hosts: Sequence[str]) -> None:
        """Prepend `hosts`, so that `url` uses `hosts[0]`. Existing hosts are kept because deployed clients use them."""
        self.hosts = list(dict.fromkeys([*map(_normalize_host, hosts), *self.hosts]))
        if not self.hosts:
            raise FedbnError("a new fleet requires --host: the broker's host name or IP address")

    def revoke_certificates(self, names: Sequence[str]) -> None:
        for name in dict.fromkeys(names):
            if name not in self.serials_by_name:
                hint = suggest_choice(name, self.serials_by_name) if self.serials_by_name else "check --out"
                raise FedbnError(f"{name!r} has no certificate to revoke: {hint}")
            self.revoked_serials.append(self.serials_by_name.pop(name))

    def find_unissued_names(self, client_ids: Sequence[str]) -> list[str]:
        """Validate `client_ids`. Return those without a certificate, preceded by the coordinator if it has none."""
        names_by_lowercase = {name.lower(): name for name in self.serials_by_name}
        for client_id in client_ids:
            if validate_name(client_id, "client id").lower() in (COORDINATOR_NAME, BROKER_NAME, AUTHORITY_NAME):
                raise FedbnError(f"the client id {client_id!r} is reserved: choose another id")
            if (existing_name := names_by_lowercase.setdefault(client_id.lower(), client_id)) != client_id:
                raise FedbnError(
                    f"{client_id!r} and {existing_name!r} would share a directory on a case-insensitive file system: "
                    "choose another id"
                )
        if (client_count := len(names_by_lowercase.keys() - {COORDINATOR_NAME})) > MAX_CLIENTS:
            raise FedbnError(
                f"a fleet has at most {MAX_CLIENTS:,} devices, not {client_count:,}: provision a second fleet"
            )
        return [name for name in dict.fromkeys([COORDINATOR_NAME, *client_ids]) if name not in self.serials_by_name]


def _normalize_host(host: str) -> str:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        if _DNS_NAME_PATTERN.fullmatch(host.lower()):
            return host.lower()
    else:
        if not address.is_unspecified and "%" not in host:
            return str(address)
    raise FedbnError(
        f"--host is {host!r}: expected the host name or IP address that devices connect to, with no scheme or port"
    )
