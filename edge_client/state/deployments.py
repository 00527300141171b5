"""Records which model version each exported file contains.

There is one record for each path, directly in the client's directory. An export therefore needs no lock, and one
that runs as root leaves nothing that the client's own user cannot read or replace.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from fedbn.storage.atomic import atomic_write


def write_deployment(client_directory: Path, model_path: Path, version_number: int | None) -> None:
    """Record that `model_path` contains `version_number`, or no version of this client if it is None."""
    resolved_path = model_path.resolve()
    record_path = client_directory / f"deployment-{xxhash.xxh3_64_hexdigest(os.fsencode(resolved_path))}.json"
    if version_number is None:
        record_path.unlink(missing_ok=True)
        return
    with atomic_write(record_path) as temporary_path:
        temporary_path.write_text(json.dumps({"path": str(resolved_path), "version": version_number}), encoding="ascii")
        temporary_path.chmod(0o644)


def read_deployments(client_directory: Path) -> dict[int, list[str]]:
    """Return the paths of the exported files that have not been deleted, by version number."""
    paths_by_version: dict[int, list[str]] = {}
    for record_path in sorted(client_directory.glob("deployment-*.json")):
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            record = json.loads(record_path.read_bytes())
            with suppress(PermissionError):  # the file can exist in a directory that this user cannot search
                Path(record["path"]).stat()
            paths_by_version.setdefault(record["version"], []).append(record["path"])
    return paths_by_version
