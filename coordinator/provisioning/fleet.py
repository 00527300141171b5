"""Writes the directories of a fleet's certificate authority, broker, coordinator and clients."""

import copy
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock

from coordinator.provisioning.certificates import (
    KeyPair,
    build_revocation_list,
    create_authority,
    issue_broker_certificate,
    issue_client_certificate,
)
from coordinator.provisioning.index import AUTHORITY_NAME, BROKER_NAME, CertificateIndex
from coordinator.provisioning.mosquitto import ACL, ACL_FILE, CRL_FILE, get_owner_name, render_mosquitto_config
from fedbn.broker.settings import CA_FILE, CERT_FILE, KEY_FILE, URL_FILE
from fedbn.errors import FedbnError
from fedbn.storage.atomic import atomic_write, make_directory, write_private_file

CONFIG_FILE = "mosquitto.conf"
_INDEX_FILE = "ledger.json"


@dataclass(frozen=True)
class ProvisionResult:
    url: str
    issued_names: list[str]
    needs_restart: bool  # a running broker must be restarted to apply the changes
    config_backup_path: Path | None  # the backup of a user-edited mosquitto.conf that was regenerated


def provision_fleet(
    output_directory: Path,
    client_ids: Sequence[str],
    *,
    hosts: Sequence[str] = (),
    port: int | None = None,
    revoke: Sequence[str] = (),
) -> ProvisionResult:
    """Create or update the fleet in `output_directory`. An id in both `client_ids` and `revoke` is reissued."""
    output_directory = output_directory.resolve()
    authority_directory = output_directory / AUTHORITY_NAME
    if not str(output_directory).isprintable():
        raise FedbnError(f"mosquitto.conf cannot contain the path {str(output_directory)!r}: choose another --out")
    if not authority_directory.is_dir():
        if any(output_directory.glob("*")):
            raise FedbnError(
                f"{output_directory} is not empty and contains no fleet: pass a new or empty directory as --out"
            )
        _update_index(CertificateIndex(), client_ids, hosts, port, revoke)  # validates before any file is created
    make_directory(authority_directory)
    if (uid := authority_directory.stat().st_uid) != os.geteuid():
        owner = get_owner_name(authority_directory) or f"\\#{uid}"
        raise FedbnError(
            f"{output_directory} belongs to {owner}, whose broker cannot read files that the current user writes: "
            f"use 'sudo -u {owner}'"
        )
    with FileLock(authority_directory / "lock"):
        authority, previous_index = _load_or_create_authority(output_directory)
        index = copy.deepcopy(previous_index)
        new_names = _update_index(index, client_ids, hosts, port, revoke)
        for name in new_names:
            if name not in revoke and (output_directory / name / KEY_FILE).exists():
                raise FedbnError(
                    f"{output_directory / name} contains a key that is not in this fleet's index: "
                    "move it, or choose another id"
                )
        key_pairs = {name: issue_client_certificate(authority, name) for name in new_names}
        index.serials_by_name |= {name: f"{pair.certificate.serial_number:x}" for name, pair in key_pairs.items()}

        has_new_hosts = set(index.hosts) != set(previous_index.hosts)
        _write_broker_directory(output_directory / BROKER_NAME, authority, index, has_new_hosts=has_new_hosts)
        has_new_acl = _write_if_changed(output_directory / BROKER_NAME / ACL_FILE, ACL.encode())
        config_backup_path = _write_broker_config(output_directory, index)
        # The index is saved before any client key, so that every usable certificate can be revoked.
        _save_index(authority_directory, index)
        for name in set(revoke):
            _remove_credentials(output_directory / name)
        _write_credentials(output_directory, authority, index, key_pairs)

    has_changed = bool(revoke) or index.config_text != previous_index.config_text or has_new_hosts or has_new_acl
    return ProvisionResult(index.url, new_names, bool(previous_index.config_text) and has_changed, config_backup_path)


def _update_index(
    index: CertificateIndex, client_ids: Sequence[str], hosts: Sequence[str], port: int | None, revoke: Sequence[str]
) -> list[str]:
    """Apply `revoke`, `hosts` and `port` to `index`, and return the names that need a certificate."""
    index.revoke_certificates(revoke)
    index.add_hosts(hosts)
    index.port = port or index.port
    return index.find_unissued_names(client_ids)


def _save_index(authority_directory: Path, index: CertificateIndex) -> None:
    _write_if_changed(authority_directory / _INDEX_FILE, msgspec.json.format(msgspec.json.encode(index), indent=1))


def _load_or_create_authority(output_directory: Path) -> tuple[KeyPair, CertificateIndex]:
    directory = output_directory / AUTHORITY_NAME
    if not (directory / _INDEX_FILE).exists() and not (output_directory / BROKER_NAME).exists():
        authority = create_authority()
        _write_if_changed(directory / KEY_FILE, authority.key_pem)
        _write_if_changed(directory / CA_FILE, authority.certificate_pem)
        _save_index(directory, CertificateIndex())
    try:
        authority = KeyPair.from_pem((directory / CA_FILE).read_bytes(), (directory / KEY_FILE).read_bytes())
        return authority, msgspec.json.decode((directory / _INDEX_FILE).read_bytes(), type=CertificateIndex)
    except (FileNotFoundError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise FedbnError(
            f"{directory} is incomplete, corrupt or from a newer release: restore it, or create a fleet in a new --out"
        ) from error


def _write_broker_directory(
    directory: Path, authority: KeyPair, index: CertificateIndex, *, has_new_hosts: bool
) -> None:
    if has_new_hosts or not (directory / CERT_FILE).exists():
        make_directory(directory)
        for file_name, content in _encode_pem_files(
            authority, issue_broker_certificate(authority, index.hosts)
        ).items():
            _write_if_changed(directory / file_name, content)
    revoked_serials = (int(serial, 16) for serial in index.revoked_serials)
    _write_if_changed(directory / CRL_FILE, build_revocation_list(authority, revoked_serials))


def _write_broker_config(output_directory: Path, index: CertificateIndex) -> Path | None:
    """Regenerate mosquitto.conf if it is missing or outdated. Return the backup's path if the user had edited it."""
    config_path, backup_path = output_directory / CONFIG_FILE, None
    config_text = render_mosquitto_config(output_directory / BROKER_NAME, index.hosts, index.port)
    if config_text != index.config_text or not config_path.exists():
        if config_path.exists() and config_path.read_bytes() != index.config_text.encode():
            candidates = (output_directory / f"{CONFIG_FILE}.edited-{number}" for number in itertools.count(1))
            backup_path = config_path.replace(next(path for path in candidates if not path.exists()))
        _write_if_changed(config_path, config_text.encode())
        index.config_text = config_text
    return backup_path


def _remove_credentials(directory: Path) -> None:
    for file_name in (CA_FILE, CERT_FILE, KEY_FILE, URL_FILE):
        (directory / file_name).unlink(missing_ok=True)
    with suppress(OSError):  # `directory` was moved to its client, or contains the user's files
        directory.rmdir()


def _write_credentials(
    output_directory: Path, authority: KeyPair, index: CertificateIndex, key_pairs: dict[str, KeyPair]
) -> None:
    """Update the broker URL in the existing credentials directories, and create one for each of `key_pairs`."""
    url_line = f"{index.url}\n".encode()
    for name in index.serials_by_name:
        if (output_directory / name).is_dir():
            _write_if_changed(output_directory / name / URL_FILE, url_line)
    # New files replace nothing, so they skip the fsync, which would take about 30 s for 1,000 clients.
    for name, key_pair in key_pairs.items():
        (output_directory / name).mkdir(mode=0o700, exist_ok=True)
        for file_name, content in {**_encode_pem_files(authority, key_pair), URL_FILE: url_line}.items():
            write_private_file(output_directory / name / file_name, content)


def _encode_pem_files(authority: KeyPair, key_pair: KeyPair) -> dict[str, bytes]:
    return {CA_FILE: authority.certificate_pem, KEY_FILE: key_pair.key_pem, CERT_FILE: key_pair.certificate_pem}


def _write_if_changed(path: Path, content: bytes) -> bool:
    """Write `content` to `path` unless it is already there. Return whether the file was written."""
    if path.exists() and path.read_bytes() == content:
        return False
    with atomic_write(path) as temporary_path:
        write_private_file(temporary_path, content)
    return True
