"""The `compact` codec."""

import numpy as np

from fedbn.codecs.base import DeltaSource, Residual
from fedbn.codecs.container import ContainerCodec, ContainerWriter
from fedbn.codecs.low_rank import quantize_tensor
from fedbn.codecs.tiles import read_tiles
from fedbn.tensors import Signature, TensorInfo, Tensors

_MAX_EXACT_TENSOR_SIZE = 256  # values; covers most bias vectors


def is_quantized(tensor: TensorInfo) -> bool:
    return tensor.role in ("weight", "norm_affine") and tensor.size > _MAX_EXACT_TENSOR_SIZE


class CompactCodec(ContainerCodec):
    """Quantizes parameters with error feedback. Running statistics and small tensors are encoded losslessly."""

    def encode_delta(
        self, layout: Signature, source: DeltaSource, base_weights: Tensors, residual: Residual
    ) -> tuple[bytes, Residual]:
        writer = ContainerWriter(layout)
        next_residual: Residual = {}
        for tensor in layout:
            tiles = read_tiles(tensor, source)
            if is_quantized(tensor):
                for tile in quantize_tensor(tensor, tiles, base_weights.get(tensor.name), residual, next_residual):
                    writer.write_quantized_tile(tile)
            else:
                for _, values in tiles:
                    writer.write_exact_tile(values)
        return writer.build_blob(), next_residual

    def round_random_weights(self, weights: np.ndarray) -> None:
        """Round `weights` to three significant bits, which reduces the first snapshot to a fifth of its size."""
        bits = weights.view(np.uint32)
        bits += 1 << 20
        bits &= 0xFFE00000
