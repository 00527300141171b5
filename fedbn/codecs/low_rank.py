"""Lossy quantization of a delta, with error feedback.

Each tile is approximated by the sum of three terms:

1. A multiple of the base weights, which captures weight decay in one number.
2. The product of two int8 matrices, because the rest of a matrix's delta is close to low rank.
3. Sparse values, for the remaining entries that reach three quarters of a quantization step.

The approximation error is the residual, which is added to the next round's delta. It is stored as int8 under the
tensor's name, with one float32 scale for each tile under `NAME@unit`.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fedbn.codecs.base import Residual
from fedbn.codecs.tiles import Tile
from fedbn.tensors import TensorInfo

MAX_RANK = 64
_FULL_RANK_TILE_SIZE = 1 << 18  # a smaller tile gets half of `MAX_RANK`
_FULL_STEP_TENSOR_SIZE = 65_536  # smaller tensors get finer steps: they cost few bytes, and each value matters more

# Steps and thresholds, in units of the root mean square of the delta without its multiple of the base weights.
_SPARSE_STEP = 4.0
_SPARSE_STEP_WITH_FACTORS = 6.0
_FACTOR_STEP = 1.6
_MIN_SINGULAR_VALUE = 0.7
_MIN_BASE_COMPONENT = 0.05

_MIN_REMAINDER_FRACTION = 0.01  # of the whole delta; keeps the steps above the rounding error of pure weight decay
_LEFT_FACTOR_RMS = 1.5
_RIDGE_PENALTY = 0.01

# Per-round decay of the residual for matrix tiles. The next local update partly repeats the residual, so a decay of
# 1.0 applies that component twice, and needs more bytes to reach the same loss.
_MATRIX_RESIDUAL_DECAY = 0.85

_UNITS_PER_STEP = 160
_THRESHOLD_UNITS = 120  # three quarters of a step, so that a residual fits in int8
_MAX_LEVEL = 250
_MIN_STEP = 1e-30  # far above the subnormal range, where rounding differs between machines


class LowRankFactors(NamedTuple):
    step: float
    left: np.ndarray  # int8, row_count x rank
    right: np.ndarray  # int8, rank x column_count

    def compute_product(self) -> np.ndarray:
        """Return `step * left @ right`, flattened.

        The result is bit-identical on every machine, because the integer sums are exact in float32 in any order.
        """
        product = (self.left.astype(np.float32) @ self.right.astype(np.float32)).reshape(-1)
        product *= np.float32(self.step)
        return product


class SparseValues(NamedTuple):
    step: float
    indices: np.ndarray
    levels: np.ndarray  # integer multiples of `step`, as float32


class QuantizedTile(NamedTuple):
    base_scale: float  # the multiple of the base weights
    factors: LowRankFactors | None
    sparse_values: SparseValues


def quantize_tensor(
    tensor: TensorInfo,
    deltas: Iterable[tuple[Tile, np.ndarray]],
    base_weights: np.ndarray | None,
    residual: Residual,
    next_residual: Residual,
) -> Iterator[QuantizedTile]:
    """Quantize each tile of `deltas` after adding `residual`, and write the quantization error to `next_residual`."""
    has_residual = tensor.name in residual
    residual_values = next_residual[tensor.name] = np.empty(tensor.size, np.int8)
    residual_units = []
    step_scale = min(1.0, math.sqrt(tensor.size / _FULL_STEP_TENSOR_SIZE))
    for tile_index, (tile, delta) in enumerate(deltas):
        scale, base_scale, factors = _compute_rms(delta), 0.0, None
        error = delta + get_decayed_residual(residual, tensor.name, tile, tile_index, _MATRIX_RESIDUAL_DECAY)
        if base_weights is not None:
            weights = base_weights.reshape(-1)[tile.flat_slice]
            base_scale = _subtract_base_component(error, weights, scale)
            if base_scale:  # in a wide layer, weight decay can be many times larger than the rest of the delta
                scale = max(_compute_rms(delta - weights * np.float32(base_scale)), _MIN_REMAINDER_FRACTION * scale)
        if has_residual:
            # The second term spreads the residual over several rounds when the learning rate decreases.
            scale = max(scale, _compute_rms(error) / 2)
        if tile.is_matrix:
            max_rank = MAX_RANK if tile.size >= _FULL_RANK_TILE_SIZE else MAX_RANK // 2
            factors = _factorize_matrix(error.reshape(tile.row_count, tile.column_count), max_rank, step_scale * scale)
        if factors is not None:
            error -= factors.compute_product()
            sparse_step = _SPARSE_STEP_WITH_FACTORS * scale
        else:
            # Without a residual, almost no value would reach the full step.
            sparse_step = _SPARSE_STEP * step_scale * scale / (1 if has_residual else 2)
        sparse_values = _subtract_sparse_values(error, sparse_step)
        residual_values[tile.flat_slice] = np.rint(error, out=error)
        residual_units.append(sparse_values.step / _UNITS_PER_STEP)
        yield QuantizedTile(base_scale, factors, sparse_values)
    next_residual[f"{tensor.name}@unit"] = np.array(residual_units, np.float32)


def get_decayed_residual(
    residual: Residual, name: str, tile: Tile, tile_index: int, matrix_decay: float
) -> np.ndarray | np.float32:
    """Return the part of `residual` to add to the next delta of `tile`, which belongs to the tensor `name`."""
    if name not in residual:
        return np.float32(0)
    decayed_unit = residual[f"{name}@unit"][tile_index] * np.float32(matrix_decay if tile.is_matrix else 1)
    return np.multiply(residual[name][tile.flat_slice], decayed_unit, dtype=np.float32)


def _subtract_base_component(error: np.ndarray, weights: np.ndarray, scale: float) -> float:
    """Subtract the projection of `error` onto `weights` in place, and return its coefficient.

    Returns 0 and leaves `error` unchanged if the projection's RMS is below `_MIN_BASE_COMPONENT * scale`.
    """
    weights_rms = _compute_rms(weights)
    if not (1e-12 < scale < 1e12 and 1e-12 < weights_rms < 1e12):
        return 0.0
    base_scale = np.float32(float(error @ weights) / len(error) / weights_rms**2)
    if abs(base_scale) * weights_rms < _MIN_BASE_COMPONENT * scale:
        return 0.0
    error -= weights * base_scale
    return float(base_scale)


def _factorize_matrix(matrix: np.ndarray, max_rank: int, scale: float) -> LowRankFactors | None:
    """Return factors of `matrix` from one step of subspace iteration, or None if no singular value is significant."""
    row_count, column_count = matrix.shape
    if not 1e-12 < scale < 1e12:
        return None
    # Seeded by `scale`, which changes every round: the residual would accumulate in a fixed projection's null space.
    rng = np.random.default_rng(np.float32(scale).view(np.uint32))
    random_projection = rng.standard_normal((max_rank, row_count), np.float32)
    basis, singular_values = _compute_row_basis(_compute_row_basis(random_projection @ matrix)[0] @ matrix.T)
    # Each additional rank costs `row_count + column_count` integers.
    is_significant = singular_values > _MIN_SINGULAR_VALUE * scale * math.sqrt(row_count + column_count)
    if not is_significant.any():
        return None
    left_norm = _LEFT_FACTOR_RMS * math.sqrt(row_count)
    left = np.rint(basis[is_significant].T * left_norm).clip(-127, 127)
    # Ridge regression, because rounding can make two columns of `left` collinear.
    right = np.linalg.inv(left.T @ left + _RIDGE_PENALTY * np.eye(left.shape[1], dtype=np.float32)) @ left.T @ matrix
    step = float(np.float32(max(_FACTOR_STEP * scale / left_norm, float(np.abs(right).max()) / 127)))
    return LowRankFactors(step, left.astype(np.int8), np.rint(right / np.float32(step)).astype(np.int8))


def _compute_row_basis(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the right singular vectors of `matrix` as rows, and its singular values, using its Gram matrix."""
    matrix = matrix.astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix @ matrix.T)
    singular_values = np.sqrt(np.maximum(eigenvalues, eigenvalues[-1] * 1e-10 + 1e-300))
    return ((eigenvectors / singular_values).T @ matrix).astype(np.float32), singular_values


def _subtract_sparse_values(error: np.ndarray, step: float) -> SparseValues:
    """Quantize `error` with a dead zone, and replace it with the quantization error in residual units.

    Rounding to the nearest multiple of `step` would overshoot by up to half a step, and correcting that costs bytes.
    """
    magnitudes = np.abs(error)
    max_magnitude = float(magnitudes.max())
    # At most `max_magnitude`, or a uniform shift would quantize to zero in every round.
    step = max(min(step, max_magnitude), max_magnitude / _MAX_LEVEL, _MIN_STEP)
    mantissa, exponent = math.frexp(step)
    step = math.ldexp(math.floor(mantissa * 256), exponent - 8)  # 8 bits, so that `step * level` is exact in float32
    unit = step / _UNITS_PER_STEP
    indices = np.flatnonzero(magnitudes >= np.float32(unit * _THRESHOLD_UNITS))
    error *= np.float32(1 / unit)
    selected = error[indices]
    levels = np.trunc((selected + np.copysign(_UNITS_PER_STEP - _THRESHOLD_UNITS + 0.01, selected)) / _UNITS_PER_STEP)
    error[indices] = selected - levels * _UNITS_PER_STEP
    return SparseValues(step, indices, levels)


def _compute_rms(values: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return math.sqrt(float(values @ values) / len(values))
