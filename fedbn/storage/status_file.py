"""The file through which a running process reports its state to the `status` command.

The file is overwritten in place under a lock. An atomic replace would flush every version and wear out an SD card,
whereas the kernel writes back an overwritten file about every 30 seconds. A second file stays locked while the process
runs, and the kernel releases that lock on any exit.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from fedbn.storage.atomic import open_private_file

Record = TypeVar("Record")

_LOCK_TIMEOUT_S = 1.0  # the writer may have been suspended while it holds the lock
_LOCK_POLL_INTERVAL_S = 0.002


class StatusFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._liveness_lock_path = path.with_suffix(".lock")

    @contextmanager
    def mark_running(self) -> Iterator[None]:
        with self._liveness_lock_path.open("ab") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            yield

    def is_running(self) -> bool:
        try:
            with self._liveness_lock_path.open("rb") as lock_file:
                return not _try_shared_lock(lock_file.fileno())
        except FileNotFoundError:
            return False

    def write(self, record: msgspec.Struct) -> None:
        content = msgspec.json.encode(record)
        with os.fdopen(open_private_file(self.path, os.O_WRONLY | os.O_CREAT), "wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(content)
            file.truncate()

    def read(self, record_type: type[Record]) -> Record:
        """Decode the file as `record_type`. Raises `FileNotFoundError`, or `ValueError` if it is corrupt."""
        with self.path.open("rb") as file:
            deadline = time.monotonic() + _LOCK_TIMEOUT_S
            while not _try_shared_lock(file.fileno()) and time.monotonic() < deadline:
                time.sleep(_LOCK_POLL_INTERVAL_S)
            return msgspec.json.decode(file.read(), type=record_type)


def _try_shared_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
