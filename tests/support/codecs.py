"""Shortcuts for encoding a dictionary of arrays."""

import numpy as np

from fedbn.tensors import TensorInfo


def make_normal_array(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_layout(tensors, role="weight"):
    return [TensorInfo(name, tensor.shape, "float32", role) for name, tensor in tensors.items()]


def encode_tensors(codec, deltas, *, residual=None, base_weights=None, role="weight"):
    """Return the blob for `deltas` and the next residual."""
    return codec.encode_delta(
        make_layout(deltas, role), lambda name: deltas[name].reshape(-1).__getitem__, base_weights or {}, residual or {}
    )
