"""Persists an `AdaptationState` across restarts. Writes are rate-limited to reduce SD card wear."""

import logging
import math
import time
import zlib
from pathlib import Path

import msgspec
import numpy as np

from export.adaptation.adapter import AdaptationState
from export.files import iter_file_blocks
from fedbn.storage.atomic import atomic_write, make_directory, open_private_file

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SAVE_INTERVAL_S = 600.0


class StateFile:
    """The `.npz` file under `state_dir` that belongs to `model_path`.

    It records the size and checksum of the model, so that the state is discarded when a new export replaces it.
    """

    def __init__(self, state_dir: Path, model_path: Path) -> None:
        path_checksum = zlib.crc32(bytes(model_path.absolute()))
        self.path = state_dir / "online" / f"{model_path.stem[:64]}.{path_checksum:08x}.npz"
        content_checksum = 0
        for block in iter_file_blocks(model_path):
            content_checksum = zlib.crc32(block, content_checksum)
        self._model_id = f"{model_path.stat().st_size}-{content_checksum:08x}"
        self._saved_state: AdaptationState | None = None
        self._saved_at = -math.inf

    def load(self) -> AdaptationState | None:
        """Return the saved state, or None if there is none. A corrupt or mismatched file is deleted."""
        try:
            # The zip checksums detect a truncated or zero-filled file.
            with self.path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                values = {key: array if array.ndim else array.item() for key, array in archive.items()}
            if (values["format"], values["model"]) == (FORMAT_VERSION, self._model_id):
                self._saved_state = msgspec.convert(values, AdaptationState)
                logger.info("resuming with the adapted statistics in %s", self.path)
                return self._saved_state
            reason = "belongs to another model or format version"
        except FileNotFoundError:
            return None
        except Exception as error:  # a corrupt zip file can raise any exception type
            reason = f"cannot be read ({type(error).__name__})"
        logger.warning("%s %s: starting from the trained statistics", self.path, reason)
        self.delete()
        return None

    def save_if_due(self, state: AdaptationState) -> None:
        """Save `state` if it has finished warming up and `SAVE_INTERVAL_S` has elapsed since the last write."""
        if state is self._saved_state or state.is_warming_up:
            return
        if time.monotonic() - self._saved_at >= SAVE_INTERVAL_S:
            self.save(state)

    def save(self, state: AdaptationState) -> None:
        """Write `state` atomically. An `OSError` is only logged, so that a full disk does not stop inference."""
        if state is self._saved_state:
            return
        if not state.depth:
            self.delete()
            self._saved_state = state
            return
        self._saved_at = time.monotonic()
        values = {field.encode_name: getattr(state, field.name) for field in msgspec.structs.fields(state)}
        try:
            make_directory(self.path.parent)
            with (
                atomic_write(self.path) as temporary_path,
                open(temporary_path, "wb", opener=open_private_file) as file,
            ):
                np.savez(file, format=FORMAT_VERSION, model=self._model_id, **values)
        except OSError as error:
            logger.warning("cannot save %s (%s): adaptation continues in memory", self.path, error.strerror)
        else:
            self._saved_state = state

    def delete(self) -> None:
        self._saved_state = None
        try:
            self.path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("cannot delete %s (%s)", self.path, error.strerror)
