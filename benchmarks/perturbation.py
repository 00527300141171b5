"""The replacement for training when round overhead is measured. Both fedbn-edge and Flower clients use it."""

import zlib
from collections.abc import Iterable

import numpy as np

_BLOCK_SIZE = 1 << 18
_NOISE = 1e-3 * np.random.default_rng(0).standard_normal(2 * _BLOCK_SIZE, np.float32)


def add_noise(arrays: Iterable[np.ndarray], client_id: str, round_number: int) -> None:
    """Add precomputed Gaussian noise to `arrays` in place. It is cheap, and has no structure that a codec can use."""
    rng = np.random.default_rng([zlib.crc32(client_id.encode()), round_number])
    for array in arrays:
        values = array.reshape(-1)
        for start in range(0, len(values), _BLOCK_SIZE):
            block = values[start : start + _BLOCK_SIZE]
            block += _NOISE[rng.integers(_BLOCK_SIZE) :][: len(block)]
