"""Atomic and durable file writes, owner-only permissions, and the single-writer lock."""

import fcntl
import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedbn.errors import FedbnError


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write. If the block does not raise, sync it and rename it to `path`.

    After a power loss, `path` has either the old content or the new content. The temporary file of a writer that was
    killed is removed by the next write to `path`.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        # Each writer holds a shared lock on the directory, so the exclusive lock proves that no file is in use.
        with suppress(OSError):
            fcntl.flock(directory_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for stale_path in path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.tmp"):
                stale_path.unlink()
        with suppress(OSError):  # a network file system may not lock directories
            fcntl.flock(directory_descriptor, fcntl.LOCK_SH)
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(path)
        fsync_path(path.parent)
    finally:
        os.close(directory_descriptor)
        temporary_path.unlink(missing_ok=True)


def open_private_file(path: str | Path, flags: int) -> int:
    """An `opener` for `open` that creates `path` with mode 0600."""
    return os.open(path, flags, 0o600)


def write_private_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, creating it with mode 0600. Use it inside `atomic_write` to replace a file."""
    with open(path, "wb", opener=open_private_file) as file:
        file.write(content)


def make_directory(directory: Path) -> None:
    """Create `directory` and its parents with mode 0700, and sync each new entry to disk."""
    if not directory.is_dir():
        make_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        fsync_path(directory.parent)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def acquire_write_lock(path: Path, holder: str) -> Iterator[None]:
    """Hold an exclusive lock on `path`, or raise `FedbnError` naming `holder`. The kernel releases it on any exit."""
    from filelock import FileLock, Timeout  # it imports asyncio, which the inference runtime does not need

    make_directory(path.parent)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise FedbnError(f"{holder} is already running on this machine (it holds {path}): stop it first") from error
    try:
        yield
    finally:
        lock.release()
