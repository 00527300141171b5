"""A client's update as vectors that can be summed, and their fixed-point form within one group."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from fedbn.clipping import BaseNorms, UpdateStats, compute_aggregation_weights, compute_base_norms
from fedbn.codecs.base import CodecError, DecodedTile, DeltaSource, Residual
from fedbn.codecs.fixed_point import FixedPointFormat, RotatedFormat, WordFormat
from fedbn.codecs.linear import Broadcast, LinearCodec
from fedbn.codecs.lossless import LosslessCodec
from fedbn.codecs.tiles import require_finite
from fedbn.manifest import Manifest
from fedbn.privacy.secure_aggregation.messages import Advertisement, SummandStats
from fedbn.tensors import Tensors, compute_norm

_FINE_BITS = 32
_CLOSED_FORM_BITS = 24
_STATISTICS_BITS = 48  # the variances of one model differ by many orders of magnitude
_COARSE_LEVELS_PER_CLIENT = 12
_COUNTER_FORMAT = WordFormat(1, 64)  # each client adds 1, so the sum shows whether the masks cancelled
_MAX_NORM = 1e18


class Summand(NamedTuple):
    """`fine` and `coarse` come from `LinearCodec`. `unmasked_statistics` is a lossless delta, or empty."""

    fine: np.ndarray
    coarse: np.ndarray
    statistics: np.ndarray
    unmasked_statistics: bytes

    @property
    def vectors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.fine, self.coarse, self.statistics

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(
            [*(vector.view(np.uint8).data for vector in self.vectors), self.unmasked_statistics]
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> "Summand":
        fine, coarse, statistics, unmasked = msgspec.msgpack.decode(data, type=tuple[memoryview, ...])
        vectors = np.frombuffer(fine, np.float32), np.frombuffer(coarse, np.float32), np.frombuffer(statistics)
        return cls(*vectors, bytes(unmasked))

    def get_stats(self, sample_count: int, step_count: int) -> SummandStats:
        norms = (compute_norm([vector]) for vector in self.vectors)
        return SummandStats(sample_count, step_count, *map(_round_norm_up, norms))


class SummandCodec:
    """Converts the deltas of one round to summands, and a mean of summands back."""

    def __init__(self, manifest: Manifest, round_number: int, broadcast: Broadcast) -> None:
        method = manifest.method
        self.manifest, self.round_number, self.broadcast = manifest, round_number, broadcast
        self.layout = manifest.get_update_layout(round_number)
        self.is_closed_form = method.is_closed_form_round(manifest.signature, round_number)
        statistics = [tensor for tensor in self.layout if method.is_reported_as_statistic(tensor)]
        parameters = [tensor for tensor in self.layout if not method.is_reported_as_statistic(tensor)]
        self.statistics_layout = statistics if method.can_sum_statistics else []
        self.unmasked_layout = [] if method.can_sum_statistics else statistics
        self.linear_codec = LinearCodec(
            parameters,
            broadcast,
            is_lossless=manifest.task.wire.codec == "lossless",
            uses_basis=manifest.uses_basis(round_number),
        )

    @cached_property
    def base_norms(self) -> BaseNorms:
        """Rounded, so that a difference in the last bits between machines does not change the clipping."""
        return BaseNorms(*map(_round_norm_up, compute_base_norms(self.layout, self.broadcast.weights)))

    def encode_delta(self, source: DeltaSource, residual: Residual, sample_count: int) -> tuple[Summand, Residual]:
        """Return the summand and the next residual. Raises `CodecError` if the delta is not finite, or too large."""
        with np.errstate(over="ignore", invalid="ignore"):
            fine, coarse, next_residual = self.linear_codec.encode_delta(source, residual)
        deltas = {
            tensor.name: require_finite(source(tensor.name)(slice(None)), tensor.name).astype(np.float64)
            for tensor in self.statistics_layout
        }
        for tensor in self.statistics_layout:
            if (
                tensor.role == "norm_variance"
                and (self.broadcast.weights[tensor.name].ravel() + deltas[tensor.name] < 0).any()
            ):
                raise CodecError(f"tensor {tensor.name!r} has a negative variance")
        terms = self.manifest.method.get_statistics_terms(deltas, self.broadcast.weights, sample_count)
        statistics = np.concatenate([np.empty(0), *(terms[name] for name in deltas)])
        if not (norm := compute_norm([fine, statistics])) < _MAX_NORM:
            raise CodecError(f"the update has the norm {norm:.3g}, expected less than {_MAX_NORM:g}")
        unmasked = (
            LosslessCodec().encode_delta(self.unmasked_layout, source, {}, {})[0] if self.unmasked_layout else b""
        )
        return Summand(fine, coarse, statistics, unmasked), next_residual

    def decode_parameters(self, mean: Summand) -> Iterator[DecodedTile]:
        return self.linear_codec.decode_delta(mean.fine, mean.coarse)

    def decode_statistics(self, mean: Summand) -> Tensors:
        """Return the mean of the clients' `Method.get_statistics_terms`, as flat arrays."""
        ends = np.cumsum([tensor.size for tensor in self.statistics_layout], dtype=int)
        tensor_names = [tensor.name for tensor in self.statistics_layout]
        return dict(zip(tensor_names, np.split(mean.statistics, ends), strict=False))


class GroupFormat:
    """The weights, clipping and quantization steps of one group, which every member derives from the membership."""

    def __init__(self, codec: SummandCodec, membership: Mapping[str, Advertisement]) -> None:
        stats = {client_id: advertisement.stats for client_id, advertisement in sorted(membership.items())}
        update_stats = {
            client_id: UpdateStats(item.sample_count, item.step_count, item.parameter_norm, item.statistics_norm)
            for client_id, item in stats.items()
        }
        self.weights_by_client, _ = compute_aggregation_weights(update_stats, codec.base_norms, 0)
        self._factors: dict[str, tuple[float, float, float]] = {}  # for the fine, coarse and statistics vectors
        fine_norms, coarse_norms, statistics_norms = {}, {}, {}
        for client_id, weights in self.weights_by_client.items():
            factor, statistics_factor = (
                weights.weight * weights.parameter_scale,
                weights.weight * weights.statistics_scale,
            )
            self._factors[client_id] = factor, factor, statistics_factor
            fine_norms[client_id] = factor * stats[client_id].parameter_norm
            coarse_norms[client_id] = factor * min(stats[client_id].coarse_norm, stats[client_id].parameter_norm)
            statistics_norms[client_id] = statistics_factor * stats[client_id].statistics_norm
        fine_bits = _CLOSED_FORM_BITS if codec.is_closed_form else _FINE_BITS
        coarse_bits = (_COARSE_LEVELS_PER_CLIENT * len(membership) - 1).bit_length()
        statistics_size = sum(tensor.size for tensor in codec.statistics_layout)
        self._vector_formats = (
            FixedPointFormat(codec.linear_codec.fine_size, fine_bits, fine_norms),
            RotatedFormat(codec.linear_codec.coarse_size, coarse_bits, coarse_norms, codec.broadcast.fingerprint),
            FixedPointFormat(statistics_size, _STATISTICS_BITS, statistics_norms),
        )
        self._word_formats = (*self._vector_formats, _COUNTER_FORMAT)
        self.byte_count = sum(word_format.byte_count for word_format in self._word_formats)

    def quantize_summand(self, summand: Summand, client_id: str) -> list[np.ndarray]:
        """Return the vectors of words that `client_id` masks: its weighted and clipped `summand`, and a counter."""
        items = zip(self._vector_formats, summand.vectors, self._factors[client_id], strict=True)
        vectors = [vector_format.quantize(values, factor, client_id) for vector_format, values, factor in items]
        return [*vectors, np.ones(1, _COUNTER_FORMAT.dtype)]

    def dequantize_sum(self, vectors: list[np.ndarray], client_ids: list[str]) -> Summand:
        """Return the weighted sum of the summands of `client_ids`. Raises `CodecError` if it cannot be correct."""
        if vectors[-1][0] != len(client_ids):
            raise CodecError("the masks did not cancel")
        sums = []
        dtypes: list[type[np.floating]] = [np.float32, np.float32, np.float64]
        for vector_format, words, dtype in zip(self._vector_formats, vectors, dtypes, strict=False):
            sums.append(vector_format.dequantize(words, client_ids, dtype))
            if not (norm := compute_norm(sums[-1:])) <= (max_norm := vector_format.get_max_norm(client_ids)):
                raise CodecError(f"its norm is {norm:.3g}, but the advertised norms allow at most {max_norm:.3g}")
        return Summand(sums[0], sums[1], sums[2], b"")

    def pack_vectors(self, vectors: Iterable[np.ndarray]) -> bytes:
        return b"".join(word_format.pack(words) for word_format, words in zip(self._word_formats, vectors, strict=True))

    def unpack_vectors(self, data: bytes) -> list[np.ndarray]:
        if len(data) != self.byte_count:
            raise CodecError(f"its masked input has {len(data):,} bytes, expected {self.byte_count:,}")
        vectors, remaining = [], memoryview(data)
        for word_format in self._word_formats:
            vectors.append(word_format.unpack(remaining[: word_format.byte_count]))
            remaining = remaining[word_format.byte_count :]
        return vectors


def _round_norm_up(norm: float) -> float:
    mantissa, exponent = math.frexp(norm * norm)
    return math.sqrt(math.ldexp(math.ceil(mantissa), exponent))
