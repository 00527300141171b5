"""The linear codec for uploads under secure aggregation: the sum of encoded deltas encodes the sum of the deltas.

A delta becomes two float32 vectors, which `fixed_point` later quantizes. The *fine* vector has the tensors that are
sent in full precision, and two scalars for each other tile: its component along the base weights, which captures
weight decay, and the norm of its coefficients. The *coarse* vector has those coefficients: the rest of the tile,
projected onto a `Subspace`. The norm of the fine vector is therefore the norm of the whole encoded delta.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedbn.codecs.base import DecodedTile, DeltaSource, Residual
from fedbn.codecs.compact import CompactCodec, is_quantized
from fedbn.codecs.low_rank import get_decayed_residual
from fedbn.codecs.subspace import Subspace, get_coefficient_count, get_rank
from fedbn.codecs.tiles import Tile, iter_tiles, require_finite
from fedbn.tensors import Signature, Tensors, compute_norm

_MAX_RESIDUAL_UNITS = 127
# A direction outside the subspace waits several rounds, so a stronger decay would act as a lower learning rate.
_RESIDUAL_DECAY = 0.98


class Broadcast(NamedTuple):
    """A version of the global model, and the encoded delta that produced it."""

    layout: Signature
    weights: Tensors
    fingerprint: str
    encoded_delta: bytes


class _Segment(NamedTuple):
    name: str
    tile: Tile
    fine: slice
    coarse: slice | None  # None if the tile is sent in full precision


class LinearCodec:
    """Encodes deltas of `layout` from `broadcast.weights`. With `is_lossless`, the coarse vector is empty.

    Without `uses_basis`, no tile is projected, and `broadcast.encoded_delta` is not needed.
    """

    def __init__(self, layout: Signature, broadcast: Broadcast, *, is_lossless: bool, uses_basis: bool) -> None:
        self.fine_size = self.coarse_size = 0
        self._broadcast, self._uses_basis = broadcast, uses_basis
        self._segments: list[_Segment] = []
        for tensor in layout:
            is_coarse = not is_lossless and is_quantized(tensor) and tensor.name in broadcast.weights
            for tile in iter_tiles(tensor):
                fine = slice(self.fine_size, self.fine_size + (2 if is_coarse else tile.size))
                coefficient_count = get_coefficient_count(tile) if uses_basis else tile.size
                coarse = slice(self.coarse_size, self.coarse_size + (coefficient_count if is_coarse else 0))
                self._segments.append(_Segment(tensor.name, tile, fine, coarse if is_coarse else None))
                self.fine_size, self.coarse_size = fine.stop, coarse.stop

    def encode_delta(self, source: DeltaSource, residual: Residual) -> tuple[np.ndarray, np.ndarray, Residual]:
        """Return the fine vector, the coarse vector, and the projection error as the residual for the next call.

        The residual has the format of `low_rank`. Raises `CodecError` if the delta has a non-finite value.
        """
        fine, coarse = np.empty(self.fine_size, np.float32), np.empty(self.coarse_size, np.float32)
        next_residual: Residual = {}
        for name, segments in itertools.groupby(self._iter_segments(), lambda item: item[0].name):
            read_slice, residual_tiles = source(name), []
            for tile_index, (segment, subspace) in enumerate(segments):
                values = require_finite(read_slice(segment.tile.flat_slice), name)
                if segment.coarse is None:
                    fine[segment.fine] = values
                    continue
                error = values + get_decayed_residual(residual, name, segment.tile, tile_index, _RESIDUAL_DECAY)
                base_direction = self._get_base_direction(segment)
                base_component = error @ base_direction
                error -= base_component * base_direction
                coarse[segment.coarse] = coefficients = subspace.project(error) if subspace else error
                fine[segment.fine] = base_component, compute_norm([coefficients])
                error -= subspace.reconstruct(coefficients) if subspace else coefficients
                residual_tiles.append(_quantize_residual(require_finite(error, name)))
            if any(unit for _, unit in residual_tiles):
                next_residual[name] = np.concatenate([units for units, _ in residual_tiles])
                next_residual[f"{name}@unit"] = np.array([unit for _, unit in residual_tiles], np.float32)
        return fine, coarse, next_residual

    def decode_delta(self, fine: np.ndarray, coarse: np.ndarray) -> Iterator[DecodedTile]:
        """Yield the tiles of one encoded delta, or of a weighted mean of several."""
        for segment, subspace in self._iter_segments():
            values = fine[segment.fine]
            if segment.coarse is not None:
                base_component, max_norm = values
                coefficients = coarse[segment.coarse]
                # By the triangle inequality any excess is quantization noise, which would swamp a tile that is at rest.
                if (norm := compute_norm([coefficients])) > max_norm:
                    coefficients = coefficients * np.float32(max(max_norm, 0) / norm)
                values = subspace.reconstruct(coefficients) if subspace else coefficients
                values = values + base_component * self._get_base_direction(segment)
            yield DecodedTile(segment.name, segment.tile.flat_slice, values)

    def _get_base_direction(self, segment: _Segment) -> np.ndarray:
        weights = self._broadcast.weights[segment.name].reshape(-1)[segment.tile.flat_slice]
        return weights / np.float32(compute_norm([weights]) or 1)

    def _iter_segments(self) -> Iterator[tuple[_Segment, Subspace | None]]:
        """Yield each segment with its subspace, if it has one. Only one subspace is in memory at a time."""
        previous_tiles = self._iter_previous_tiles()
        for segment in self._segments:
            subspace = None
            if self._uses_basis and segment.coarse is not None and get_rank(segment.tile):
                key = (segment.name, segment.tile.start)
                previous = next(tile for tile_key, tile in previous_tiles if tile_key == key)
                seed = f"{self._broadcast.fingerprint} {segment.name} {segment.tile.start}"
                subspace = Subspace.from_previous_delta(segment.tile, _densify(segment.tile, previous), seed)
            yield segment, subspace

    def _iter_previous_tiles(self) -> Iterator[tuple[tuple[str, int], DecodedTile]]:
        """Yield the tiles of `broadcast.encoded_delta`, keyed by name and start, without their weight decay term."""
        layout, encoded_delta = self._broadcast.layout, self._broadcast.encoded_delta
        zeros = {tensor.name: np.broadcast_to(np.float32(0), tensor.size) for tensor in layout}
        keys = ((tensor.name, tile.start) for tensor in layout for tile in iter_tiles(tensor))
        yield from zip(keys, CompactCodec().decode_delta(layout, encoded_delta, zeros), strict=True)


def _densify(tile: Tile, decoded: DecodedTile) -> np.ndarray:
    if isinstance(decoded.indices, slice):
        return decoded.values
    values = np.zeros(tile.size, np.float32)
    values[decoded.indices - tile.start] = decoded.values
    return values


def _quantize_residual(error: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `error` as int8 multiples of a unit, and that unit."""
    unit = np.abs(error).max() / np.float32(_MAX_RESIDUAL_UNITS)
    return np.rint(error / (unit or np.float32(1))).astype(np.int8), float(unit)
