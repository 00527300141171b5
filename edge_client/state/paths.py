"""Paths in a client's state directory. Each store is `STATE_DIR/devices/CLIENT_ID/NUMBER.RUN_NAME.RUN_ID/`."""

from pathlib import Path

from fedbn.identifiers import validate_name
from fedbn.storage.paths import get_next_numbered_directory, list_numbered_directories
from fedbn.storage.status_file import StatusFile

_STATUS_SUFFIX = ".status.json"


def list_client_ids(state_dir: Path) -> list[str]:
    return sorted(path.name for path in state_dir.glob("devices/*") if path.is_dir())


def get_client_directory(state_dir: Path, client_id: str) -> Path:
    return state_dir / "devices" / validate_name(client_id, "client id")


def get_cache_directory(state_dir: Path, client_id: str) -> Path:
    return get_client_directory(state_dir, client_id) / "cache"


def get_privacy_ledger_path(state_dir: Path, client_id: str) -> Path:
    return get_client_directory(state_dir, client_id) / "privacy-ledger.json"


def get_sum_ledger_path(state_dir: Path, client_id: str) -> Path:
    return get_client_directory(state_dir, client_id) / "sums.sqlite"


def get_lock_path(state_dir: Path, client_id: str, run_name: str) -> Path:
    return get_client_directory(state_dir, client_id) / f"{run_name}.lock"


def get_status_file(state_dir: Path, client_id: str, run_name: str) -> StatusFile:
    return StatusFile(get_client_directory(state_dir, client_id) / f"{run_name}{_STATUS_SUFFIX}")


def list_run_names(state_dir: Path, client_id: str) -> list[str]:
    """Return the names of the runs for which `client_id` has a status file or a store."""
    status_paths = get_client_directory(state_dir, client_id).glob(f"*{_STATUS_SUFFIX}")
    run_names = {path.name.partition(".")[0] for path in status_paths}
    return sorted(run_names.union(map(_parse_run_name, list_store_directories(state_dir, client_id, None))))


def list_store_directories(state_dir: Path, client_id: str, run_name: str | None) -> list[Path]:
    """Return the store directories of `run_name`, or of all runs if it is None, newest first."""
    directories = list_numbered_directories(get_client_directory(state_dir, client_id))
    return [directory for directory in directories if run_name in (None, _parse_run_name(directory))]


def get_store_directory(state_dir: Path, client_id: str, run_name: str, run_id: str) -> Path:
    """Return the existing store directory of `run_id`, or the path for a new one."""
    for directory in list_store_directories(state_dir, client_id, run_name):
        if directory.suffix == f".{run_id}":
            return directory
    return get_next_numbered_directory(get_client_directory(state_dir, client_id), f"{run_name}.{run_id}")


def _parse_run_name(store_directory: Path) -> str:
    return store_directory.name.split(".")[1]
