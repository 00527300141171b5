"""Splits tensors into tiles, which bounds the working memory of encoding and decoding."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedbn.codecs.base import CodecError, DeltaSource
from fedbn.tensors import TensorInfo

MAX_TILE_SIZE = 1 << 20  # values
MIN_MATRIX_SIDE = 32  # a tile with fewer rows or columns is not factorized


class Tile(NamedTuple):
    """Consecutive rows of a tensor viewed as a matrix, or a range of its flat values as a single row."""

    start: int
    row_count: int
    column_count: int

    @property
    def size(self) -> int:
        return self.row_count * self.column_count

    @property
    def is_matrix(self) -> bool:
        return min(self.row_count, self.column_count) >= MIN_MATRIX_SIDE

    @property
    def flat_slice(self) -> slice:
        return slice(self.start, self.start + self.size)


def iter_tiles(tensor: TensorInfo) -> Iterator[Tile]:
    size = tensor.size
    column_count = math.prod(tensor.shape[1:])
    if len(tensor.shape) < 2 or not 0 < column_count <= MAX_TILE_SIZE // MIN_MATRIX_SIDE:
        return (Tile(start, 1, min(MAX_TILE_SIZE, size - start)) for start in range(0, size, MAX_TILE_SIZE))
    row_count = tensor.shape[0]
    tile_count = math.ceil(row_count / (MAX_TILE_SIZE // column_count))
    boundaries = [row_count * index // tile_count for index in range(tile_count)] + [row_count]
    return (Tile(start * column_count, end - start, column_count) for start, end in pairwise(boundaries))


def read_tiles(tensor: TensorInfo, source: DeltaSource) -> Iterator[tuple[Tile, np.ndarray]]:
    """Yield each tile of `tensor` with its values from `source`. Raises `CodecError` for a non-finite value."""
    read_slice = source(tensor.name)
    for tile in iter_tiles(tensor):
        yield tile, require_finite(read_slice(tile.flat_slice), tensor.name)


def require_finite(values: np.ndarray, name: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise CodecError(f"tensor {name!r} contains NaN or infinite values")
    return values
