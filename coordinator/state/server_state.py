"""The state that the coordinator commits atomically, and the transition from one version to the next."""

import logging
from dataclasses import dataclass, field

import msgspec

from coordinator.aggregation.base import Aggregator
from coordinator.aggregation.server_optimizer import ServerOptimizer
from coordinator.aggregation.weighted_mean import accumulate_mean_delta
from coordinator.state.early_stopping import EarlyStopping
from coordinator.state.records import RoundRecord
from fedbn.clipping import AggregationWeights
from fedbn.codecs.base import DeltaSource, Residual
from fedbn.codecs.lossless import LosslessCodec
from fedbn.manifest import Manifest
from fedbn.tensors import Tensors, compute_fingerprint
from fedbn.transfer import Blob

logger = logging.getLogger(__name__)


class ServerMetadata(msgspec.Struct):
    """The state other than tensors. There is no RNG state, because sampling hashes the seed and the round number."""

    run_id: str
    version: int = 0
    fingerprint: str = ""
    previous_fingerprint: str = ""
    max_reference_norm: float = msgspec.field(default=0.0, name="usual_norm")
    # For each client id, the `base_fingerprint` of its most recently aggregated update.
    last_aggregated_base: dict[str, str] = msgspec.field(default_factory=dict, name="counted")
    live_client_ids: list[str] = msgspec.field(default_factory=list, name="live")
    last_round: RoundRecord | None = None
    final_version: int | None = None  # overrides `rounds.count` after early stopping or retraining
    retraining_cycle: tuple[int, int] | None = None  # its first round and its round count
    early_stopping: EarlyStopping = msgspec.field(default_factory=EarlyStopping)


@dataclass
class ServerState:
    manifest: Manifest
    metadata: ServerMetadata
    weights: Tensors
    momentum: Tensors = field(default_factory=dict)
    residual: Residual = field(default_factory=dict)
    encoded_delta: bytes = b""  # from the previous version to this one
    frozen_blob: Blob | None = None  # the same in every version, so it is not part of a checkpoint
    # With early stopping only: the latest weights with the best validation metric, and those of the previous version.
    best_weights: Tensors = field(default_factory=dict)
    previous_weights: Tensors = field(default_factory=dict)  # not part of a checkpoint

    @classmethod
    def create_initial(cls, manifest: Manifest, weights: Tensors, run_id: str) -> "ServerState":
        manifest, frozen_blob = manifest.split_frozen()
        metadata = ServerMetadata(run_id, fingerprint=compute_fingerprint(0, weights))
        return cls(manifest, metadata, weights, frozen_blob=frozen_blob)

    @property
    def final_version(self) -> int:
        return self.metadata.final_version or self.manifest.task.rounds.count

    @property
    def is_finished(self) -> bool:
        return self.metadata.version >= self.final_version

    def reset_schedule(self, retraining_round_count: int | None = None) -> None:
        """Schedule `retraining_round_count` further rounds or, if it is None, the rounds up to `rounds.count`."""
        metadata = self.metadata
        metadata.final_version, metadata.retraining_cycle, metadata.early_stopping = None, None, EarlyStopping()
        self.best_weights = {}
        if retraining_round_count is not None:
            metadata.final_version = metadata.version + retraining_round_count
            metadata.retraining_cycle = (metadata.version + 1, retraining_round_count)

    def record_round(self, record: RoundRecord) -> None:
        """Store the `record` of the current version, and finish the run if early stopping applies."""
        metadata, task = self.metadata, self.manifest.task
        metadata.last_round = record
        if (max_round_count := task.rounds.early_stopping_rounds) is None or self.is_finished:
            return
        is_best = metadata.early_stopping.add_round(record, task.data.get_task_type())
        if is_best and metadata.version > 1:  # version 0 is untrained
            self.best_weights = self.previous_weights
        if metadata.early_stopping.rounds_without_improvement >= max_round_count:
            metadata.final_version = metadata.version
            logger.info(
                "stopping early after round %d: the validation metric has not improved for %d rounds",
                metadata.version,
                max_round_count,
            )
            if self.best_weights:
                self._restore_best_weights()

    def _restore_best_weights(self) -> None:
        """Redefine the current version, which must not have been announced yet, as `best_weights`."""
        self.weights = {name: tensor.copy() for name, tensor in self.previous_weights.items()}
        self.metadata.version -= 1
        self.metadata.fingerprint = self.metadata.previous_fingerprint
        self.momentum.clear()
        self._advance_version(
            lambda name: (self.best_weights[name] - self.previous_weights[name]).reshape(-1).__getitem__, is_exact=True
        )

    def apply_aggregate(self, updates: Aggregator) -> dict[str, AggregationWeights]:
        """Advance to the next version by aggregating `updates`. Returns the aggregation weights by client id."""
        metadata = self.metadata
        if self.manifest.task.rounds.early_stopping_rounds is not None:
            self.previous_weights = {name: tensor.copy() for name, tensor in self.weights.items()}
        weights_by_client, metadata.max_reference_norm = updates.compute_weights(metadata.max_reference_norm)
        optimizer = ServerOptimizer(self.manifest, self.momentum)
        accumulators = optimizer.prepare_accumulators(updates.layout)
        accumulate_mean_delta(updates, weights_by_client, accumulators)
        metadata.last_aggregated_base.update(dict.fromkeys(weights_by_client, metadata.fingerprint))
        self._advance_version(optimizer.create_delta_source(accumulators, self.weights))
        return weights_by_client

    def _advance_version(self, delta_source: DeltaSource, *, is_exact: bool = False) -> None:
        """Encode the delta and apply its *decoded* values, so that `weights` is bit-identical to each client's copy."""
        codec, layout, metadata = self.manifest.codec, self.manifest.shared_layout, self.metadata
        # A closed-form head is sent exactly. Every codec can decode a lossless delta.
        is_closed_form = self.manifest.method.is_closed_form_round(self.manifest.signature, metadata.version + 1)
        encoder = LosslessCodec() if is_exact or is_closed_form else codec
        self.encoded_delta, self.residual = encoder.encode_delta(layout, delta_source, self.weights, self.residual)
        codec.apply_delta(layout, self.encoded_delta, self.weights)
        metadata.version += 1
        metadata.previous_fingerprint = metadata.fingerprint
        metadata.fingerprint = compute_fingerprint(metadata.version, self.weights)
