"""The metadata of a client checkpoint. The encoded field names are part of the store format."""

from typing import Any

import msgspec

from edge_client.state.privacy_ledger import PrivacyCharge
from fedbn.protocol import Update


class SourcePaths(msgspec.Struct, frozen=True):
    """The locations of the data and the model code, recorded for export. None if passed as a Python object."""

    data_path: str | None = None
    model: str | None = None


class ClientMetadata(msgspec.Struct, frozen=True):
    run_id: str
    sources: SourcePaths = SourcePaths()
    version: int = 0
    weights_fingerprint: str = msgspec.field(name="weights", default="")
    round_count: int = 0
    rounds_trained: int = 0
    metrics: dict[str, float] = msgspec.field(name="scores", default_factory=dict)
    uncovered_classes: list[str] = msgspec.field(default_factory=list)  # without a sample in the final `metrics`
    update: Update | None = None
    # The SHA-256 of the update's manifest if its blob is a `Summand`, which may leave the client only when masked.
    summand_manifest: str = ""
    training_digest: str = ""  # of that summand; see `compute_training_digest`
    update_key: str = ""  # of that summand; see `compute_update_key`
    privacy_charge: PrivacyCharge | None = None  # the cost of `update`, if it is differentially private
    manifest_part: str = msgspec.field(name="manifest", default="")
    weight_parts: list[str] = msgspec.field(name="chain", default_factory=list)
    residual_part: str = msgspec.field(name="residual", default="")
    # Replaces `residual_part` once the coordinator reports that it has aggregated `update`.
    pending_residual_part: str = msgspec.field(name="pending_residual", default="")
    final_part: str = msgspec.field(name="final", default="")  # omits the frozen tensors
    reference_part: str = ""  # inputs and outputs of the final model; see `fedbn.models.reference`
    measured_keys: dict[str, Any] = msgspec.field(default_factory=dict)  # as in `DatasetSplits`
    final_data_fingerprint: str = ""  # `DataContent.fingerprint` of the data to which the final model was fitted
    trained_hashes_part: str = ""  # `DataContent.training_hashes` of the last round that the client trained
    new_sample_count: int = 0  # the final model's training samples that are not in `trained_hashes_part`

    @property
    def part_names(self) -> set[str]:
        residual_parts = self.residual_part, self.pending_residual_part
        final_parts = self.final_part, self.reference_part
        return {self.manifest_part, *self.weight_parts, *residual_parts, *final_parts, self.trained_hashes_part}
