"""The codec interface.

Sender and receiver both know a blob's *layout*: the tensors that it contains, in order. Tensors are processed in
tiles, so that neither side needs a second copy of the model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fedbn.errors import FedbnError
from fedbn.tensors import Signature, Tensors

DeltaSource = Callable[[str], Callable[[slice], np.ndarray]]
"""Maps a tensor name to a function that returns the float32 values for a slice of its flat indices."""

Residual = Tensors
"""Error-feedback state: the part of earlier deltas that has not been transmitted, in a codec's own format."""


class CodecError(FedbnError):
    """A blob is malformed, does not match its layout, or contains non-finite values."""


class DecodedTile(NamedTuple):
    name: str
    indices: slice | np.ndarray  # into the flattened tensor
    values: np.ndarray


class Codec(ABC):
    @abstractmethod
    def encode_delta(
        self, layout: Signature, source: DeltaSource, base_weights: Tensors, residual: Residual
    ) -> tuple[bytes, Residual]:
        """Return the encoded delta and the residual for the next call.

        `source` provides the delta from `base_weights`, which the receiver also has. `residual` is the previous
        call's result, or empty on the first call. Raises `CodecError` if the delta has a non-finite value.
        """

    @abstractmethod
    def decode_delta(self, layout: Signature, blob: bytes, base_weights: Tensors) -> Iterator[DecodedTile]:
        """Yield the tiles of the delta in `blob`; omitted indices are zero. Raises `CodecError` if it is invalid."""

    @abstractmethod
    def get_max_size(self, layout: Signature) -> int:
        """Return an upper bound on the size in bytes of a blob for `layout`."""

    def apply_delta(self, layout: Signature, blob: bytes, weights: Tensors) -> None:
        """Add the delta in `blob` to `weights` in place.

        Uses only elementwise float32 operations in a fixed order, so the result is bit-identical on every machine.
        """
        for name, indices, values in self.decode_delta(layout, blob, weights):
            weights[name].reshape(-1)[indices] += values

    def round_random_weights(self, weights: np.ndarray) -> None:  # noqa: B027
        """Optionally reduce the precision of randomly initialized float32 `weights` in place, to shrink a snapshot."""
