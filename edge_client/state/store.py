"""The committed state of one client in one run.

The local state cannot be downloaded again, so every checkpoint contains it. Parts contain only data that can be
downloaded or recomputed, so a corrupt part never loses the client's BatchNorm state.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec
import numpy as np

from edge_client.state.backends import StorageBackend
from edge_client.state.data_content import DataChange, DataContent, compute_data_change
from edge_client.state.global_model import GlobalModelReplica
from edge_client.state.metadata import ClientMetadata, SourcePaths
from edge_client.state.privacy_ledger import PrivacyCharge
from fedbn.codecs.base import Residual
from fedbn.manifest import Manifest
from fedbn.protocol import Update
from fedbn.storage.checkpoints import CorruptCheckpointError, add_prefixes, bytes_to_array, select_prefix
from fedbn.tensors import Tensors
from fedbn.transfer import Blob

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


class ClientStore:
    def __init__(self, storage: StorageBackend, run_id: str = "") -> None:
        """Load the latest checkpoint from `storage`, without its parts. `run_id` is used if the store is empty."""
        self.storage = storage
        tensors, raw_metadata = storage.load() or ({}, {"run_id": run_id})
        self.metadata = msgspec.convert(raw_metadata, ClientMetadata)
        self.local_state = select_prefix(tensors, "local")
        self.update_blob = Blob.from_bytes(tensors["update"].tobytes()) if self.metadata.update else None
        self.manifest: Manifest | None = None
        self.manifest_key = self.manifest_digest = ""
        self.needs_frozen = False
        self.replica = GlobalModelReplica()
        self._trained_hashes: np.ndarray | None = None  # None if the client has not trained, or they are not stored
        self._unsaved_manifest = b""
        self._previous_part_names: set[str] = set()

    def load_manifest(self) -> Manifest:
        self.set_manifest(self.storage.read_part(self.metadata.manifest_part)["blob"].tobytes())
        self._unsaved_manifest = b""
        assert self.manifest is not None
        return self.manifest

    def load_weights(self, manifest: Manifest) -> Tensors:
        self.replica.load_parts(
            self.storage, self.metadata.weight_parts, manifest.codec, manifest.shared_layout, self.metadata.version
        )
        return self.replica.weights

    def save_frozen(self, manifest: Manifest, snapshot: bytes) -> None:
        assert manifest.frozen_descriptor is not None
        self.storage.write_frozen(manifest.frozen_descriptor.sha256.hex(), manifest.decode_frozen(snapshot))
        self.needs_frozen = False

    def verify_frozen(self, manifest: Manifest) -> None:
        """Set `needs_frozen` to whether the frozen tensors that `manifest` names are missing or corrupt."""
        if manifest.frozen_descriptor is not None:
            key = manifest.frozen_descriptor.sha256.hex()
            tensors = _try_load(lambda: self.storage.read_frozen(key), "downloading the frozen tensors again")
            self.needs_frozen = tensors is None

    def load_model_tensors(self, manifest: Manifest) -> Tensors:
        """Return every tensor of the final model or, if there is none, of the latest committed round."""
        tensors = load_frozen(self.storage, manifest)
        if self.metadata.final_part:
            tensors |= self.storage.read_part(self.metadata.final_part)
        else:
            tensors |= self.load_weights(manifest) | self.local_state
        return {tensor.name: tensors[tensor.name] for tensor in manifest.signature}

    def load_reference(self) -> Tensors:
        """Return the reference of the final model, which is empty if there is none."""
        return self.storage.read_part(self.metadata.reference_part) if self.metadata.reference_part else {}

    def get_data_change(self, content: DataContent) -> DataChange:
        """Compare `content` with the samples of the last round that this client trained."""
        if self._trained_hashes is not None:
            return compute_data_change(self._trained_hashes, content.training_hashes)
        sample_count = len(content.training_hashes)
        return DataChange(0 if self.metadata.rounds_trained else sample_count, 0, sample_count)

    def resume(self) -> None:
        """Load the manifest, the global weights and the sample hashes, and verify the rest. Skips any corrupt part."""
        if hashes_part := self.metadata.trained_hashes_part:
            tensors = _try_load(lambda: self.storage.read_part(hashes_part), "treating the current data as trained")
            self._trained_hashes = tensors["hashes"] if tensors else None
        if self.metadata.manifest_part and (manifest := _try_load(self.load_manifest, "downloading the task again")):
            _try_load(lambda: self.load_weights(manifest), "downloading the shared weights again")
            self.verify_frozen(manifest)
        for part_name in filter(None, [self.metadata.final_part, self.metadata.reference_part]):
            if _try_load(partial(self.storage.read_part, part_name), "finalizing the model again") is None:
                self.metadata = msgspec.structs.replace(self.metadata, final_part="", reference_part="")

    def set_manifest(self, manifest_bytes: bytes) -> None:
        self.manifest = Manifest.from_bytes(manifest_bytes)
        descriptor = Blob.from_bytes(manifest_bytes).descriptor
        self.manifest_key, self.manifest_digest = descriptor.key, descriptor.sha256.hex()
        self._unsaved_manifest = manifest_bytes

    def load_residual(self, last_aggregated_base: str) -> tuple[str, Residual]:
        """Return the part name and tensors of the error-feedback residual for the next update.

        This is `pending_residual_part` if `last_aggregated_base` equals the stored update's `base_fingerprint`, and
        `residual_part` otherwise. Returns `("", {})` if the part is missing or corrupt.
        """
        metadata = self.metadata
        is_aggregated = metadata.update is not None and metadata.update.base_fingerprint == last_aggregated_base
        part_name = metadata.pending_residual_part if is_aggregated else metadata.residual_part
        if not part_name:
            return "", {}
        residual = _try_load(lambda: self.storage.read_part(part_name), "continuing without the residual")
        return (part_name, residual) if residual else ("", {})

    def commit_round(
        self,
        local_state: Tensors,
        update: Update,
        update_blob: Blob,
        training_digest: str,
        update_key: str,
        residual_part: str,
        pending_residual: Residual,
        sources: SourcePaths,
        content: DataContent,
        round_count: int,
        privacy_charge: PrivacyCharge | None = None,
    ) -> None:
        """Atomically save the result of a round. `residual_part` is the name that `load_residual` returned."""
        assert self.manifest is not None
        self._commit_checkpoint(
            local_state,
            update_blob,
            sources=sources,
            measured_keys=content.measured_keys,
            round_count=round_count,
            trained_hashes_part=self._save_trained_hashes(content),
            new_sample_count=0,
            rounds_trained=self.metadata.rounds_trained + 1,
            metrics=update.metrics,
            update=update,
            privacy_charge=privacy_charge,
            summand_manifest=self.manifest_digest if self.manifest.uses_secure_aggregation else "",
            training_digest=training_digest,
            update_key=update_key,
            residual_part=residual_part,
            pending_residual_part=self.storage.write_part("residual", pending_residual) if pending_residual else "",
            final_part="",
            reference_part="",
            uncovered_classes=[],
        )

    def commit_final(
        self,
        model_tensors: Tensors,
        reference: Tensors,
        metrics: dict[str, float],
        uncovered_classes: list[str],
        sources: SourcePaths,
        content: DataContent,
    ) -> None:
        """Save the final model. The training state is retained, so that the run can be extended."""
        assert self.manifest is not None
        frozen = load_frozen(self.storage, self.manifest)
        changed_tensors = {
            name: tensor
            for name, tensor in model_tensors.items()
            if name not in frozen or not np.array_equal(tensor, frozen[name])
        }
        hashes_part = self.metadata.trained_hashes_part
        if self._trained_hashes is None and self.metadata.rounds_trained:
            hashes_part = self._save_trained_hashes(content)  # a baseline for later changes
        self._commit_checkpoint(
            self.local_state,
            self.update_blob,
            sources=sources,
            measured_keys=content.measured_keys,
            round_count=self.replica.version,
            metrics=metrics,
            uncovered_classes=uncovered_classes,
            final_part=self.storage.write_part("final", changed_tensors),
            reference_part=self.storage.write_part("reference", reference),
            final_data_fingerprint=content.fingerprint,
            trained_hashes_part=hashes_part,
            new_sample_count=self.get_data_change(content).added_count,
        )

    def prune_parts(self) -> None:
        """Delete the parts that neither the latest nor the previous checkpoint references."""
        self.storage.prune_parts(self.metadata.part_names | self._previous_part_names)

    def _save_trained_hashes(self, content: DataContent) -> str:
        """Return the name of a part with `content.training_hashes`, which is written only if they have changed."""
        if self._trained_hashes is not None and np.array_equal(self._trained_hashes, content.training_hashes):
            return self.metadata.trained_hashes_part
        self._trained_hashes = content.training_hashes
        return self.storage.write_part("samples", {"hashes": content.training_hashes})

    def _commit_checkpoint(self, local_state: Tensors, update_blob: Blob | None, **changed_fields: object) -> None:
        if self._unsaved_manifest:
            manifest_tensors = {"blob": bytes_to_array(self._unsaved_manifest)}
            changed_fields["manifest_part"] = self.storage.write_part("manifest", manifest_tensors)
        metadata = msgspec.structs.replace(
            self.metadata,
            version=self.replica.version,
            weights_fingerprint=self.replica.fingerprint,
            weight_parts=self.replica.save_parts(self.storage),
            **changed_fields,
        )
        tensors = add_prefixes(local=local_state)
        if update_blob is not None:
            tensors["update"] = bytes_to_array(update_blob.data)
        self.storage.save(tensors, msgspec.to_builtins(metadata))
        self._previous_part_names = self.metadata.part_names
        self.metadata, self.local_state, self.update_blob = metadata, local_state, update_blob
        self._unsaved_manifest = b""
        self.prune_parts()


def load_frozen(storage: StorageBackend, manifest: Manifest) -> Tensors:
    """Return the frozen tensors that `manifest` names. Raises `CorruptCheckpointError` if they are missing."""
    if manifest.frozen_descriptor is None:
        return {}
    if (tensors := storage.read_frozen(key := manifest.frozen_descriptor.sha256.hex())) is None:
        raise CorruptCheckpointError(f"the frozen tensors with SHA-256 {key} are missing")
    return tensors


def _try_load(load_part: Callable[[], Result], recovery_message: str) -> Result | None:
    """Return `load_part()`, or log a warning with `recovery_message` and return None if the part is corrupt."""
    try:
        return load_part()
    except CorruptCheckpointError as error:
        logger.warning("%s: %s", error, recovery_message)
        return None
