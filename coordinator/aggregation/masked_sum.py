"""Sums the masked inputs of each group, removes the masks, and averages the groups' sums."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from coordinator.aggregation.base import Aggregator
from fedbn.clipping import AggregationWeights
from fedbn.codecs.lossless import decode_snapshot
from fedbn.privacy.secure_aggregation.group import Group
from fedbn.privacy.secure_aggregation.masking import add_pairwise_masks, apply_mask
from fedbn.privacy.secure_aggregation.messages import Advertisement, MaskedInput, RevealedShares
from fedbn.privacy.secure_aggregation.summand import GroupFormat, Summand, SummandCodec
from fedbn.tensors import Tensors


class SavedSum(msgspec.Struct):
    """A `MaskedSum` whose survivors are final. It contains nothing that the broker has not seen."""

    membership: dict[str, Advertisement]
    min_clients: int
    sharer_ids: frozenset[str]
    masked_words: bytes
    unmasked_statistics: dict[str, bytes]


class GroupSum(NamedTuple):
    """The sum of the survivors' summands, each multiplied by its weight within the group."""

    summand: Summand
    weights_by_client: dict[str, AggregationWeights]
    unmasked_statistics: dict[str, bytes]


class MaskedSum:
    """`sharer_ids` are the members that mask with each other. The survivors are those whose input has been added."""

    def __init__(self, codec: SummandCodec, group: Group) -> None:
        self.group = group
        self.sharer_ids: frozenset[str] = frozenset()
        self.group_format = GroupFormat(codec, group.membership)
        self._unmasked_layout = codec.unmasked_layout
        self._vectors: list[np.ndarray] = []
        self._unmasked_statistics: dict[str, bytes] = {}  # has an entry for every survivor

    @classmethod
    def from_saved(cls, codec: SummandCodec, saved: SavedSum) -> "MaskedSum":
        masked_sum = cls(codec, Group(saved.membership, saved.min_clients))
        masked_sum.sharer_ids, masked_sum._unmasked_statistics = saved.sharer_ids, saved.unmasked_statistics
        masked_sum._vectors = masked_sum.group_format.unpack_vectors(saved.masked_words)
        return masked_sum

    def to_saved(self) -> SavedSum:
        masked_words = self.group_format.pack_vectors(self._vectors)
        # The threshold is at least `min_clients` and a majority, so as `min_clients` it reproduces itself.
        return SavedSum(
            self.group.membership, self.group.threshold, self.sharer_ids, masked_words, self._unmasked_statistics
        )

    @property
    def survivor_ids(self) -> frozenset[str]:
        return frozenset(self._unmasked_statistics)

    def add_input(self, client_id: str, masked_input: MaskedInput) -> None:
        """Add the input of `client_id`. Raises `CodecError` and adds nothing if it is invalid."""
        vectors = self.group_format.unpack_vectors(masked_input.masked_words)
        if self._unmasked_layout:
            decode_snapshot(self._unmasked_layout, masked_input.unmasked_statistics)
        for total, words in zip(self._vectors, vectors, strict=False):
            total += words
        self._vectors = self._vectors or vectors
        self._unmasked_statistics[client_id] = masked_input.unmasked_statistics

    def unmask(self, revealed: Mapping[str, RevealedShares]) -> GroupSum:
        """Remove the masks in place, given at least `threshold` replies. Raises `CodecError` for an invalid sum."""
        group, survivor_ids = self.group, sorted(self.survivor_ids)
        for survivor_id in survivor_ids:
            if survivor_id in revealed:
                seed = revealed[survivor_id].self_mask_seed
            else:
                seed = group.combine_shares({name: item.seed_shares[survivor_id] for name, item in revealed.items()})
            apply_mask(self._vectors, seed, np.subtract)
        survivor_keys = {client_id: group.membership[client_id].mask_key for client_id in survivor_ids}
        for dropped_id in self.sharer_ids.difference(survivor_ids):
            key = group.combine_shares({holder: item.key_shares[dropped_id] for holder, item in revealed.items()})
            add_pairwise_masks(self._vectors, dropped_id, key, survivor_keys)
        vectors, self._vectors = self._vectors, []
        summand = self.group_format.dequantize_sum(vectors, survivor_ids)
        weights_by_client = {client_id: self.group_format.weights_by_client[client_id] for client_id in survivor_ids}
        return GroupSum(summand, weights_by_client, self._unmasked_statistics)


class GroupAverage(Aggregator):
    """The sample-weighted mean of `group_sums`. Without any, the mean delta is zero."""

    def __init__(self, codec: SummandCodec, group_sums: Iterable[GroupSum]) -> None:
        super().__init__(codec.manifest, codec.round_number, codec.broadcast.weights)
        self._codec, self._group_sums = codec, list(group_sums)
        self._weights_by_client = dict(
            sorted(item for group_sum in self._group_sums for item in group_sum.weights_by_client.items())
        )
        self._sample_count = sum(weights.sample_count for weights in self._weights_by_client.values())

    def compute_weights(self, max_reference_norm: float) -> tuple[dict[str, AggregationWeights], float]:
        return {
            client_id: weights._replace(weight=weights.sample_count / self._sample_count)
            for client_id, weights in self._weights_by_client.items()
        }, max_reference_norm

    def accumulate_updates(
        self, weights_by_client: Mapping[str, AggregationWeights], accumulators: Tensors
    ) -> list[Tensors]:
        if not self._group_sums:
            return []
        codec, method, mean = self._codec, self.manifest.method, self._compute_mean(weights_by_client)
        for name, indices, values in codec.decode_parameters(mean):
            accumulators[name].reshape(-1)[indices] += values
        if codec.unmasked_layout:
            blobs = [blob for item in self._group_sums for _, blob in sorted(item.unmasked_statistics.items())]
            deltas = [decode_snapshot(codec.unmasked_layout, blob) for blob in blobs]
            return [{name: delta[name] + self.base_weights.get(name, 0) for name in delta} for delta in deltas]
        mean_terms = codec.decode_statistics(mean)
        if method.reduces_statistics:
            return [method.pool_statistics_terms(mean_terms, self.base_weights, self._sample_count)]
        for name, values in mean_terms.items():
            accumulators[name].reshape(-1)[:] += values
        return []

    def _compute_mean(self, weights_by_client: Mapping[str, AggregationWeights]) -> Summand:
        """Rescale each group's sum in place from weights within its membership to `weights_by_client`, and add them."""
        totals: list[np.ndarray] = []
        for summand, group_weights, _ in self._group_sums:
            client_id = next(iter(group_weights))
            factor = weights_by_client[client_id].weight / group_weights[client_id].weight
            vectors = [np.require(vector, requirements="W") for vector in summand.vectors]  # Ray's are read-only
            for vector in vectors:
                vector *= factor
            for total, vector in zip(totals, vectors, strict=False):
                total += vector
            totals = totals or vectors
        return Summand(totals[0], totals[1], totals[2], b"")
