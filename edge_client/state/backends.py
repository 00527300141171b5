"""Storage backends for a client's store.

A store consists of small checkpoints and large immutable *parts*. A checkpoint references parts by name, so
consecutive checkpoints can share them. Frozen tensors are stored by hash, and shared by all stores of a client.
"""

import secrets
from collections.abc import Set
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from fedbn.storage.aggregation import load_aggregation, save_aggregation
from fedbn.storage.atomic import make_directory
from fedbn.storage.checkpoints import CheckpointManager, CorruptCheckpointError, load_checkpoint, save_checkpoint
from fedbn.tensors import Tensors


class StorageBackend(Protocol):
    def load(self) -> tuple[Tensors, dict[str, Any]] | None:
        """Return the tensors and metadata of the latest valid checkpoint, or None if the store is empty."""

    def save(self, tensors: Tensors, metadata: dict[str, Any]) -> None:
        """Atomically write a new checkpoint."""

    def read_part(self, name: str) -> Tensors:
        """Return the tensors of part `name`. Raises `CorruptCheckpointError` if it is missing or corrupt."""

    def write_part(self, kind: str, tensors: Tensors) -> str:
        """Write `tensors` as a new part and return its unique name, which contains `kind`."""

    def prune_parts(self, retained_names: Set[str]) -> None:
        """Delete every part that is not in `retained_names`."""

    def read_frozen(self, key: str) -> Tensors | None:
        """Return the frozen tensors stored under `key`, if any. Raises `CorruptCheckpointError` if they are corrupt."""

    def write_frozen(self, key: str, tensors: Tensors) -> None:
        """Atomically store the frozen `tensors` under `key`."""

    def read_session(self) -> bytes:
        """Return the secure aggregation session, or empty bytes if it is missing or corrupt."""

    def write_session(self, session: bytes) -> None:
        """Atomically replace the session. No previous one is kept, since using it could undo a decision."""


class FileStorage(CheckpointManager):
    """Stores checkpoints and parts as safetensors files in one directory."""

    def read_part(self, name: str) -> Tensors:
        return load_checkpoint(self.directory / name)[0]

    def write_part(self, kind: str, tensors: Tensors) -> str:
        name = f"part-{kind}-{secrets.token_hex(6)}.safetensors"
        make_directory(self.directory)
        save_checkpoint(self.directory / name, tensors, {})
        return name

    def prune_parts(self, retained_names: Set[str]) -> None:
        for path in self.directory.glob("part-*"):
            if path.name not in retained_names:
                path.unlink(missing_ok=True)

    def read_frozen(self, key: str) -> Tensors | None:
        path = self._get_frozen_path(key)
        return load_checkpoint(path)[0] if path.exists() else None

    def write_frozen(self, key: str, tensors: Tensors) -> None:
        path = self._get_frozen_path(key)
        make_directory(path.parent)
        save_checkpoint(path, tensors, {})

    def read_session(self) -> bytes:
        return load_aggregation(self.directory)

    def write_session(self, session: bytes) -> None:
        save_aggregation(self.directory, session)

    def _get_frozen_path(self, key: str) -> Path:
        return self.directory.parent / "frozen" / f"{key}.safetensors"


class MemoryStorage:
    """Stores the latest checkpoint and the parts in memory, for simulated clients."""

    def __init__(self) -> None:
        self.checkpoint: tuple[Tensors, dict[str, Any]] | None = None
        self.parts: dict[str, Tensors] = {}
        self._frozen: dict[str, Tensors] = {}
        self.session = b""
        self._part_counter = count()

    def load(self) -> tuple[Tensors, dict[str, Any]] | None:
        return self.checkpoint and (copy_tensors(self.checkpoint[0]), self.checkpoint[1])

    def save(self, tensors: Tensors, metadata: dict[str, Any]) -> None:
        self.checkpoint = copy_tensors(tensors), metadata

    def read_part(self, name: str) -> Tensors:
        if name not in self.parts:
            raise CorruptCheckpointError(f"part {name} is missing")
        return copy_tensors(self.parts[name])

    def write_part(self, kind: str, tensors: Tensors) -> str:
        name = f"{kind}-{next(self._part_counter)}"
        self.parts[name] = copy_tensors(tensors)
        return name

    def prune_parts(self, retained_names: Set[str]) -> None:
        self.parts = {name: tensors for name, tensors in self.parts.items() if name in retained_names}

    def read_frozen(self, key: str) -> Tensors | None:
        return copy_tensors(self._frozen[key]) if key in self._frozen else None

    def write_frozen(self, key: str, tensors: Tensors) -> None:
        self._frozen[key] = copy_tensors(tensors)

    def read_session(self) -> bytes:
        return self.session

    def write_session(self, session: bytes) -> None:
        self.session = session


def copy_tensors(tensors: Tensors) -> Tensors:
    return {name: tensor.copy() for name, tensor in tensors.items()}
