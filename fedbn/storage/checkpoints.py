"""Checksummed safetensors files, and a directory that keeps the two most recent checkpoints."""

import errno
import json
import logging
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedbn.errors import FedbnError
from fedbn.storage.atomic import atomic_write, make_directory
from fedbn.tensors import Tensors

FORMAT_VERSION = 1
logger = logging.getLogger(__name__)


class CorruptCheckpointError(FedbnError):
    """A stored file is missing, truncated or modified."""


def save_checkpoint(path: Path, tensors: Tensors, metadata: dict[str, Any]) -> None:
    """Atomically write `tensors` and `metadata` to `path`, with the format version and a checksum."""
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    header = {"fedbn_format": str(FORMAT_VERSION), "meta": json.dumps(metadata)}
    header["checksum"] = _compute_checksum(contiguous, header)
    with atomic_write(path) as temporary_path:
        try:
            save_file(contiguous, temporary_path, header)
        except SafetensorError as error:
            raise OSError(errno.EIO, f"cannot write {path}: {error}") from error


def load_checkpoint(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """Return the tensors and metadata in `path`. Raises `CorruptCheckpointError` unless its checksum matches."""
    try:
        # A memory map would count twice in the resident set size.
        with safe_open(path, framework="np", backend="pread") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        is_valid = header["checksum"] == _compute_checksum(tensors, header)
    except (SafetensorError, FileNotFoundError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise CorruptCheckpointError(f"{path} is missing or corrupt ({error})") from error
    if not is_valid:
        raise CorruptCheckpointError(f"{path} is corrupt (checksum mismatch)")
    if header["fedbn_format"] != str(FORMAT_VERSION):
        raise FedbnError(
            f"{path} has store format {header['fedbn_format']}, from a newer fedbn-edge, "
            f"and this release reads format {FORMAT_VERSION}: upgrade it"
        )
    return tensors, json.loads(header["meta"])


def _compute_checksum(tensors: Tensors, header: dict[str, str]) -> str:
    digest = xxhash.xxh3_128(f"{header['fedbn_format']} {header['meta']}".encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype.str} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def bytes_to_array(blob: bytes) -> np.ndarray:
    return np.frombuffer(blob, np.uint8)


def add_prefixes(**groups: Tensors) -> Tensors:
    """Merge `groups` into one mapping with keys `PREFIX/NAME`. `select_prefix` is the inverse."""
    return {f"{prefix}/{name}": tensor for prefix, tensors in groups.items() for name, tensor in tensors.items()}


def select_prefix(tensors: Tensors, prefix: str) -> Tensors:
    key_prefix = f"{prefix}/"
    return {name.removeprefix(key_prefix): tensor for name, tensor in tensors.items() if name.startswith(key_prefix)}


class CheckpointManager:
    """Keeps the latest checkpoint and the previous one, so that one corrupt file loses at most one save."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._last_valid_path: Path | None = None

    def list_files(self) -> list[Path]:
        """Return the checkpoint paths, newest first."""
        return sorted(self.directory.glob(f"state-{'[0-9]' * 9}.safetensors"), reverse=True)

    def load(self) -> tuple[Tensors, dict[str, Any]] | None:
        """Return the newest valid checkpoint, or None if none was ever saved. Safe while another process saves."""
        while paths := self.list_files():
            for path in paths:
                try:
                    checkpoint = load_checkpoint(path)
                except CorruptCheckpointError as error:
                    if not path.exists():
                        break  # the writer has deleted it after a newer save
                    logger.warning("%s: trying the previous checkpoint", error)
                else:
                    self._last_valid_path = path
                    return checkpoint
            else:
                if _parse_checkpoint_number(paths[0]) == 1:
                    return None  # the state before checkpoint 1 is the empty store
                raise CorruptCheckpointError(
                    f"every checkpoint in {self.directory} is corrupt: restore the directory from a backup, "
                    "or move it elsewhere to start with an empty store"
                )
        return None

    def save(self, tensors: Tensors, metadata: dict[str, Any]) -> None:
        make_directory(self.directory)
        existing_paths = self.list_files()
        number = _parse_checkpoint_number(existing_paths[0]) + 1 if existing_paths else 1
        path = self.directory / f"state-{number:09}.safetensors"
        save_checkpoint(path, tensors, metadata)
        # A killed writer leaves temporary files, from both `atomic_write` and safetensors.
        temporary_paths = [*self.directory.glob(".*.safetensors.*.tmp"), *self.directory.glob(".tmp*")]
        for stale_path in [*existing_paths, *temporary_paths]:
            if stale_path != self._last_valid_path:
                stale_path.unlink(missing_ok=True)
        self._last_valid_path = path


def _parse_checkpoint_number(path: Path) -> int:
    return int(path.stem.removeprefix("state-"))
