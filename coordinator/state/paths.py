"""Run directories: `STATE_DIR/coordinator/RUN_NAME/NUMBER.RUN_ID/`."""

from pathlib import Path

from fedbn.identifiers import validate_name
from fedbn.storage.paths import list_numbered_directories


def get_runs_directory(state_dir: Path, run_name: str) -> Path:
    """Return the parent directory of all runs named `run_name`."""
    return state_dir / "coordinator" / validate_name(run_name, "run name")


def find_latest_run_directory(state_dir: Path, run_name: str) -> Path | None:
    return next(iter(list_numbered_directories(get_runs_directory(state_dir, run_name))), None)
