"""Validates the updates of one round and stores them, still encoded, in a spool until the round closes.

They cannot be summed on arrival: the weight of each depends on all the others, and summing in client id order makes
the result bit-identical for every arrival order.
"""

import io
import math
from collections.abc import Iterator, Mapping
from typing import IO, NamedTuple

import numpy as np

from coordinator.aggregation.base import Aggregator
from fedbn.clipping import (
    AggregationWeights,
    UpdateStats,
    cap_sample_count,
    compute_aggregation_weights,
    compute_base_norms,
)
from fedbn.codecs.base import CodecError, DecodedTile
from fedbn.manifest import Manifest
from fedbn.protocol import Update
from fedbn.tensors import Tensors


class _BufferedUpdate(NamedTuple):
    update: Update
    stats: UpdateStats
    spool_offset: int


class UpdateBuffer(Aggregator):
    def __init__(self, manifest: Manifest, round_number: int, base_weights: Tensors, spool: IO[bytes]) -> None:
        super().__init__(manifest, round_number, base_weights)
        self._tensors_by_name = {tensor.name: tensor for tensor in self.layout}
        self._base_norms = compute_base_norms(self.layout, base_weights)
        self._entries: dict[str, _BufferedUpdate] = {}
        self._spool = spool
        spool.truncate(0)

    def add_update(self, client_id: str, update: Update, blob: bytes) -> None:
        """Store `update` and its encoded delta `blob`. Raises `CodecError` and stores nothing if `blob` is invalid."""
        stats = UpdateStats(
            cap_sample_count(self.manifest, update.sample_count, update.step_count),
            update.step_count,
            *self._compute_norms(blob),
        )
        spool_offset = self._spool.seek(0, io.SEEK_END)
        self._spool.write(blob)
        self._entries[client_id] = _BufferedUpdate(update, stats, spool_offset)

    def compute_weights(self, max_reference_norm: float) -> tuple[dict[str, AggregationWeights], float]:
        stats_by_client = {client_id: entry.stats for client_id, entry in sorted(self._entries.items())}
        return compute_aggregation_weights(stats_by_client, self._base_norms, max_reference_norm)

    def accumulate_updates(
        self, weights_by_client: Mapping[str, AggregationWeights], accumulators: Tensors
    ) -> list[Tensors]:
        base_weights, reduces_statistics = self.base_weights, self.manifest.method.reduces_statistics
        statistic_names = {tensor.name for tensor in self.layout if tensor.is_statistic}
        unaveraged_layout = [
            tensor
            for tensor in self.layout
            if tensor.name not in accumulators or (tensor.is_statistic and reduces_statistics)
        ]
        client_tensors = []
        for client_id, client_weights in weights_by_client.items():
            unaveraged_tensors = {
                tensor.name: base_weights[tensor.name].copy()
                if tensor.name in base_weights
                else np.zeros(tensor.shape, np.float32)
                for tensor in unaveraged_layout
            }
            for name, indices, values in self._read_delta(client_id):
                scale = client_weights.statistics_scale if name in statistic_names else client_weights.parameter_scale
                if name in unaveraged_tensors:
                    # A method's extra tensors have no accumulator, and are not clipped.
                    unaveraged_scale = scale if name in accumulators else 1
                    unaveraged_tensors[name].reshape(-1)[indices] += values * np.float32(unaveraged_scale)
                else:
                    accumulators[name].reshape(-1)[indices] += values * np.float32(client_weights.weight * scale)
            if unaveraged_tensors:
                client_tensors.append(unaveraged_tensors)
        return client_tensors

    def _read_delta(self, client_id: str) -> Iterator[DecodedTile]:
        """Read the delta of `client_id` from the spool and decode it one tile at a time."""
        entry = self._entries[client_id]
        self._spool.seek(entry.spool_offset)
        blob = self._spool.read(entry.update.descriptor.size)
        return self.manifest.codec.decode_delta(self.layout, blob, self.base_weights)

    def _compute_norms(self, blob: bytes) -> tuple[float, float]:
        """Return the L2 norms of the parameters and of the statistics in `blob`, validating every tile."""
        parameter_square_sum = statistics_square_sum = 0.0
        for name, indices, values in self.manifest.codec.decode_delta(self.layout, blob, self.base_weights):
            tensor = self._tensors_by_name[name]
            square_sum = float(np.einsum("i,i", values, values))
            if not math.isfinite(square_sum):
                raise CodecError(f"tensor {name!r} has values too large for a finite float32 norm")
            if not self.manifest.method.is_reported_as_statistic(tensor):
                parameter_square_sum += square_sum
                continue
            statistics_square_sum += square_sum
            if tensor.role == "norm_variance":
                base_variance = self.base_weights[name].reshape(-1)[indices] if name in self.base_weights else 0
                if (base_variance + values < 0).any():
                    raise CodecError(f"tensor {name!r} has a negative variance")
        return math.sqrt(parameter_square_sum), math.sqrt(statistics_square_sum)
