"""The file in which either end keeps its progress in the current secure aggregation."""

import logging
from pathlib import Path

from fedbn.storage.checkpoints import CorruptCheckpointError, bytes_to_array, load_checkpoint, save_checkpoint

logger = logging.getLogger(__name__)

_FILE_NAME = "aggregation.safetensors"


def save_aggregation(directory: Path, data: bytes) -> None:
    save_checkpoint(directory / _FILE_NAME, {"blob": bytes_to_array(data)}, {})


def load_aggregation(directory: Path) -> bytes:
    """Return the saved bytes, which are empty if the file is missing or corrupt."""
    path = directory / _FILE_NAME
    try:
        return load_checkpoint(path)[0]["blob"].tobytes() if path.exists() else b""
    except CorruptCheckpointError as error:
        logger.warning("%s: continuing without it", error)
        return b""
