"""The sampled Gaussian mechanism of DP-SGD (Abadi et al. 2016), with randomness from the operating system."""

import math
import os
from collections.abc import Callable

import msgspec
import numpy as np

_MANTISSA_BITS = 53


class SampledGaussian(msgspec.Struct, frozen=True):
    """One step: a sum over a Poisson sample, of vectors with an L2 norm of at most 1, plus Gaussian noise.

    The field names are part of the store and ledger formats.
    """

    sampling_rate: float
    noise_multiplier: float

    def compute_noisy_sum(self, get_vector: Callable[[int], np.ndarray], sample_count: int, size: int) -> np.ndarray:
        """Return the noisy sum of the clipped `get_vector(index)`. A vector that is not finite counts as zero."""
        total = self.noise_multiplier * _draw_normal(size)
        for index in np.flatnonzero(_draw_uniform(sample_count) < self.sampling_rate).tolist():
            vector = get_vector(index).astype(np.float64)
            with np.errstate(over="ignore", invalid="ignore"):
                norm = float(np.linalg.norm(vector))
            if math.isfinite(norm):
                total += vector / max(norm, 1.0)
        return total


def _draw_uniform(count: int) -> np.ndarray:
    """Return `count` uniform values in [0, 1)."""
    words = np.frombuffer(os.urandom(8 * count), np.uint64)
    return (words >> np.uint64(64 - _MANTISSA_BITS)) * 2.0**-_MANTISSA_BITS


def _draw_normal(count: int) -> np.ndarray:
    """Return `count` standard normal values, by the Box-Muller transform."""
    return np.sqrt(-2 * np.log1p(-_draw_uniform(count))) * np.cos(2 * np.pi * _draw_uniform(count))
