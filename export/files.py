"""Helpers for detecting that a model file has changed."""

import os
from collections.abc import Iterator
from pathlib import Path

FileFingerprint = tuple[int, int, int]

_BLOCK_BYTES = 1 << 18


def get_file_fingerprint(path: Path) -> FileFingerprint | None:
    """Return the inode number, size and modification time of `path`, or None if `stat` fails."""
    try:
        status = os.stat(path)  # noqa: PTH116 (called for every frame, and pathlib doubles its cost)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def iter_file_blocks(path: Path) -> Iterator[bytes]:
    """Yield the content of `path` in blocks, so that it can be hashed in constant memory."""
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            yield block
