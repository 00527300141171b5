"""Converts a `ServerState` to and from the tensors and metadata of a checkpoint."""

from pathlib import Path
from typing import Any

import msgspec

from coordinator.state.server_state import ServerMetadata, ServerState
from fedbn.manifest import Manifest
from fedbn.storage.atomic import make_directory
from fedbn.storage.checkpoints import add_prefixes, bytes_to_array, load_checkpoint, save_checkpoint, select_prefix
from fedbn.tensors import Tensors
from fedbn.transfer import Blob

_FROZEN_FILE = "frozen.safetensors"


def to_checkpoint(state: ServerState, manifest_bytes: bytes) -> tuple[Tensors, dict[str, Any]]:
    """Return the tensors, which are not copied, and the metadata. `manifest_bytes` is `state.manifest.to_bytes()`."""
    blobs = {"manifest": bytes_to_array(manifest_bytes), "difference": bytes_to_array(state.encoded_delta)}
    tensors = add_prefixes(
        weights=state.weights, momentum=state.momentum, residual=state.residual, best=state.best_weights, blobs=blobs
    )
    return tensors, msgspec.to_builtins(state.metadata)


def from_checkpoint(tensors: Tensors, metadata: dict[str, Any]) -> ServerState:
    blobs = select_prefix(tensors, "blobs")
    return ServerState(
        manifest=Manifest.from_bytes(blobs["manifest"].tobytes()),
        metadata=msgspec.convert(metadata, ServerMetadata),
        weights=select_prefix(tensors, "weights"),
        momentum=select_prefix(tensors, "momentum"),
        residual=select_prefix(tensors, "residual"),
        best_weights=select_prefix(tensors, "best"),
        encoded_delta=blobs["difference"].tobytes(),
    )


def save_frozen_blob(run_directory: Path, blob: Blob) -> None:
    make_directory(run_directory)
    save_checkpoint(run_directory / _FROZEN_FILE, {"blob": bytes_to_array(blob.data)}, {})


def load_frozen_blob(run_directory: Path) -> Blob:
    tensors, _ = load_checkpoint(run_directory / _FROZEN_FILE)
    return Blob.from_bytes(tensors["blob"].tobytes())
