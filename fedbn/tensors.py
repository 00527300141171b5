"""Tensor metadata (name, shape, dtype and role), which is all that the coordinator knows about a model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xxhash

Tensors = dict[str, np.ndarray]

Role = Literal[
    "weight",  # a parameter outside BatchNorm
    "norm_affine",  # BatchNorm scale and shift
    "norm_mean",
    "norm_variance",
    "private",  # any other buffer, and any tensor that is not floating point; never uploaded
]


@dataclass(frozen=True)
class TensorInfo:
    """One entry of a `state_dict`. Tied tensors are listed once, under their first name.

    The field names are keys of the manifest format.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    role: Role
    in_head: bool = False
    is_frozen: bool = False  # never trained, so it is in no update, delta or snapshot

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def is_statistic(self) -> bool:
        return self.role in ("norm_mean", "norm_variance")

    @property
    def is_norm_state(self) -> bool:
        return self.is_statistic or self.role == "norm_affine"


Signature = Sequence[TensorInfo]


def compute_fingerprint(version: int, weights: Tensors) -> str:
    """Return a hash of `version` and the exact bits of `weights`, which identifies one version of the global model."""
    digest = xxhash.xxh3_64(seed=version)
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def compute_norm(arrays: Iterable[np.ndarray]) -> float:
    """Return the L2 norm of all `arrays` together, accumulated in float64."""
    return math.sqrt(sum(np.einsum("i,i", array.reshape(-1), array.reshape(-1), dtype=np.float64) for array in arrays))


def diff_signatures(local: Signature, remote: Signature) -> list[str]:
    """Return one description for each tensor that differs between `local` and the coordinator's `remote` signature."""
    local_tensors = {tensor.name: tensor for tensor in local}
    remote_tensors = {tensor.name: tensor for tensor in remote}
    mismatches = []
    for name in local_tensors | remote_tensors:
        if name not in remote_tensors:
            mismatches.append(f"{name} exists only in the local model")
        elif name not in local_tensors:
            mismatches.append(f"{name} is missing from the local model")
        elif local_tensors[name] != remote_tensors[name]:
            actual, expected = _format_tensor(local_tensors[name]), _format_tensor(remote_tensors[name])
            mismatches.append(f"{name} is {actual} in the local model, expected {expected}")
    return mismatches


def _format_tensor(tensor: TensorInfo) -> str:
    return (
        f"{tensor.dtype}{list(tensor.shape)} ({tensor.role}{', head' * tensor.in_head}{', frozen' * tensor.is_frozen})"
    )
