"""The default state directory, and sequentially numbered directories inside it."""

from pathlib import Path

from platformdirs import user_data_path


def get_default_state_dir() -> Path:
    return user_data_path("fedbn-edge")


def list_numbered_directories(parent: Path) -> list[Path]:
    """Return the directories named `NUMBER.LABEL` in `parent`, newest first.

    They are ordered by number, not by timestamp, because a board's clock is unreliable.
    """
    return sorted(parent.glob(f"{'[0-9]' * 6}.*"), reverse=True)


def get_next_numbered_directory(parent: Path, label: str) -> Path:
    """Return the path of the next `NUMBER.LABEL` directory in `parent`, without creating it."""
    existing = list_numbered_directories(parent)
    number = int(existing[0].name.partition(".")[0]) + 1 if existing else 1
    return parent / f"{number:06}.{label}"
