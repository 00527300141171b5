"""Projection of a matrix onto a subspace that every party derives from the previous broadcast delta."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from fedbn.codecs.tiles import Tile

_MIN_COEFFICIENT_FRACTION = 0.25
_FULL_TILE_SIZE = 4096  # the fraction is `sqrt(_FULL_TILE_SIZE / size)`: a small tile costs few bytes
_MAX_COEFFICIENT_FRACTION = 0.75  # above this, a projection saves too little
_RIDGE = 1e-4  # relative to the squared norm of the previous delta


class Subspace(NamedTuple):
    """The matrices of the form `left @ A + B @ right.T`. `left` and `right` have orthonormal columns."""

    left: np.ndarray
    right: np.ndarray

    @classmethod
    def from_previous_delta(cls, tile: Tile, delta: np.ndarray, seed: str) -> "Subspace":
        """Return the subspace of the leading singular vectors of `delta`, completed with random directions.

        An SVD is not used, because its signs and its order of similar values differ between machines. This result is
        a well-conditioned function of `delta` and `seed`, so machines agree up to rounding error.
        """
        matrix = delta.reshape(tile.row_count, tile.column_count)
        matrix = matrix / (np.abs(matrix).max() or np.float32(1))
        matrix /= max(np.linalg.norm(matrix), np.float32(1))
        rank = get_rank(tile)
        return cls(_find_range(matrix, rank, f"{seed} left"), _find_range(matrix.T, rank, f"{seed} right"))

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return the coefficients of the flattened matrix `values`. Their norm equals that of the projection."""
        matrix = values.reshape(len(self.left), len(self.right))
        left_coefficients = self.left.T @ matrix
        right_coefficients = matrix @ self.right - self.left @ (left_coefficients @ self.right)
        return np.concatenate([left_coefficients.reshape(-1), right_coefficients.reshape(-1)])

    def reconstruct(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the flattened matrix that has `coefficients`."""
        left_coefficients, right_coefficients = np.split(coefficients, [self.left.shape[1] * len(self.right)])
        matrix = self.left @ left_coefficients.reshape(-1, len(self.right))
        matrix += right_coefficients.reshape(len(self.left), -1) @ self.right.T
        return matrix.reshape(-1)


def get_rank(tile: Tile) -> int:
    """Return the column count of `left` and of `right`, or 0 if `tile` is sent without a projection."""
    fraction = max(_MIN_COEFFICIENT_FRACTION, math.sqrt(_FULL_TILE_SIZE / tile.size))
    if not tile.is_matrix or fraction > _MAX_COEFFICIENT_FRACTION:
        return 0
    return round(fraction * tile.size / (tile.row_count + tile.column_count))


def get_coefficient_count(tile: Tile) -> int:
    return get_rank(tile) * (tile.row_count + tile.column_count) or tile.size


def generate_public_bytes(seed: str, count: int) -> np.ndarray:
    """Return `count` pseudorandom int8 values. Unlike NumPy's generators, SHAKE-128 is the same in every version."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count), np.int8)


def _find_range(matrix: np.ndarray, rank: int, seed: str) -> np.ndarray:
    """Return an orthonormal basis of `(matrix @ matrix.T + _RIDGE * I) @ R`, for a random `R` with `rank` columns."""
    random_matrix = generate_public_bytes(seed, len(matrix) * rank).reshape(-1, rank) + np.float32(0.5)
    columns = (matrix @ (matrix.T @ random_matrix) + np.float32(_RIDGE) * random_matrix).astype(np.float64)
    return (columns @ np.linalg.inv(np.linalg.cholesky(columns.T @ columns)).T).astype(np.float32)
