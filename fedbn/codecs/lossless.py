"""The `lossless` codec, which also encodes snapshots: a snapshot is a lossless delta from zero."""

from collections.abc import Callable

import numpy as np

from fedbn.codecs.base import DeltaSource, Residual
from fedbn.codecs.container import ContainerCodec, ContainerWriter
from fedbn.codecs.tiles import read_tiles
from fedbn.tensors import Signature, Tensors


class LosslessCodec(ContainerCodec):
    """Preserves every bit of each float32 value, so its residual is always empty."""

    def encode_delta(
        self, layout: Signature, source: DeltaSource, base_weights: Tensors, residual: Residual
    ) -> tuple[bytes, Residual]:
        writer = ContainerWriter(layout)
        for tensor in layout:
            for _, values in read_tiles(tensor, source):
                writer.write_exact_tile(values)
        return writer.build_blob(), {}


def encode_snapshot(layout: Signature, tensors: Tensors) -> bytes:
    def get_slice_reader(name: str) -> Callable[[slice], np.ndarray]:
        return np.asarray(tensors[name], np.float32).reshape(-1).__getitem__

    blob, _ = LosslessCodec().encode_delta(layout, get_slice_reader, {}, {})
    return blob


def decode_snapshot(layout: Signature, blob: bytes) -> Tensors:
    tensors = {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in layout}
    for name, indices, values in LosslessCodec().decode_delta(layout, blob, {}):
        tensors[name].reshape(-1)[indices] = values
    return tensors
