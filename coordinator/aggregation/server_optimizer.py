"""The server optimizer: momentum, whitening and a learning rate, applied to the mean parameter delta.

Running statistics and a head from a closed-form round are not optimized: their delta is applied unchanged.
"""

import math
from collections.abc import Callable

import numpy as np

from fedbn.codecs.base import DeltaSource
from fedbn.manifest import Manifest
from fedbn.tensors import Signature, Tensors

_WHITENING_BLOCK_SIZE = 128  # kernels whitened together, which keeps the time linear in a layer's size
_MIN_RELATIVE_EIGENVALUE = 1e-6  # smaller eigenvalues are rounding error


class ServerOptimizer:
    """Updates `momentum_buffers` in place, with the hyperparameters of `manifest.method`."""

    def __init__(self, manifest: Manifest, momentum_buffers: Tensors) -> None:
        self._method = manifest.method
        self._layout = manifest.shared_layout
        self._momentum_buffers = momentum_buffers
        self._optimized_names: set[str] = set()

    def prepare_accumulators(self, update_layout: Signature) -> Tensors:
        """Return one array for each shared tensor, to which the caller adds the round's mean delta.

        For a parameter in `update_layout`, the array is its decayed momentum buffer, which avoids a copy of the model.
        """
        momentum = self._method.server_momentum
        self._optimized_names = {tensor.name for tensor in update_layout if not tensor.is_statistic}
        accumulators: Tensors = {}
        for tensor in self._layout:
            uses_momentum = momentum > 0 and tensor.name in self._optimized_names
            if uses_momentum and tensor.name in self._momentum_buffers:
                self._momentum_buffers[tensor.name] *= np.float32(momentum)
                accumulators[tensor.name] = self._momentum_buffers[tensor.name]
            else:
                accumulators[tensor.name] = np.zeros(tensor.shape, np.float32)
                if uses_momentum:
                    self._momentum_buffers[tensor.name] = accumulators[tensor.name]
        return accumulators

    def create_delta_source(self, accumulators: Tensors, weights: Tensors) -> DeltaSource:
        """Return the optimizer step for `weights`. It is computed on demand, so only one tensor is copied at a time."""
        learning_rate, whitening = np.float32(self._method.server_lr), self._method.server_whitening

        def get_slice_reader(name: str) -> Callable[[slice], np.ndarray]:
            delta, is_optimized = accumulators[name], name in self._optimized_names
            is_convolution = delta.ndim > 2 and delta.size > 0 and is_optimized
            if whitening and is_convolution:
                delta = whiten_update(delta, weights[name], whitening)
            flat_delta = delta.reshape(-1)
            if not is_optimized or learning_rate == 1:
                return flat_delta.__getitem__
            return lambda flat_slice: flat_delta[flat_slice] * learning_rate

        return get_slice_reader


def whiten_update(delta: np.ndarray, weights: np.ndarray, strength: float) -> np.ndarray:
    """Return the convolution update `delta` with its singular values raised to the power `1 - strength`.

    The component parallel to `weights` (weight decay) and the norm of the remainder are preserved.

    Adjacent pixels are correlated, so a few low-frequency directions dominate `delta` and fine detail converges slowly.
    Whitening equalizes the directions, as Muon (Jordan et al. 2024) does for each gradient, at no cost to the clients.
    """
    block_count = math.ceil(len(delta) / _WHITENING_BLOCK_SIZE)
    delta_blocks = np.array_split(delta.reshape(len(delta), -1), block_count)
    weight_blocks = np.array_split(weights.reshape(len(weights), -1), block_count)
    whitened_blocks = [
        _whiten_block(delta_block, weight_block, strength)
        for delta_block, weight_block in zip(delta_blocks, weight_blocks, strict=True)
    ]
    return np.concatenate(whitened_blocks).reshape(delta.shape)


def _whiten_block(delta: np.ndarray, weights: np.ndarray, strength: float) -> np.ndarray:
    weights = weights.astype(np.float64)
    parallel = weights * (np.vdot(weights, delta) / (np.vdot(weights, weights) or 1))
    orthogonal = delta - parallel
    eigenvalues, eigenvectors = np.linalg.eigh(orthogonal @ orthogonal.T)
    if eigenvalues[-1] <= 0:
        return delta
    eigenvalues = (eigenvalues / eigenvalues[-1]).clip(min=0)
    gains = eigenvalues.clip(min=_MIN_RELATIVE_EIGENVALUE) ** (-strength / 2)
    gains *= math.sqrt(eigenvalues.sum() / (eigenvalues @ gains**2))
    return ((eigenvectors * gains) @ eigenvectors.T @ orthogonal + parallel).astype(np.float32)
