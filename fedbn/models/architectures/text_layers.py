"""Layers for text architectures, whose inputs are token ids, right-padded with zeros."""

from collections.abc import Callable

from torch import Tensor, nn

from fedbn.models.export_mode import is_exporting
from fedbn.token_ids import PADDING


def trim_padding(tokens: Tensor) -> Tensor:
    """Remove the trailing columns that contain only padding, which dominate the cost for short texts."""
    if is_exporting():
        return tokens
    return tokens[:, : 1 + max((tokens != PADDING).any(0).nonzero().flatten().tolist(), default=0)]


def apply_to_unpadded(layers: Callable[[Tensor], Tensor], x: Tensor, token_mask: Tensor) -> Tensor:
    """Apply `layers` to the positions of `x`, [N, L, C], in `token_mask`, so that BatchNorm statistics exclude padding.

    The output is zero at padded positions. An exported graph has fixed statistics and needs static shapes, so it
    computes every position and multiplies by the mask instead.
    """
    if is_exporting():
        return layers(x.flatten(0, 1)).reshape(x.shape[0], x.shape[1], -1) * token_mask[..., None].to(x.dtype)
    outputs = layers(x[token_mask])
    return outputs.new_zeros(*token_mask.shape, outputs.shape[1]).index_put_((token_mask,), outputs)


class ScaledEmbedding(nn.Embedding):
    """An embedding multiplied by `gain`, whose outputs have the initial standard deviation `std`.

    A small `std` keeps untrained tokens near zero. `gain` compensates for the sparse gradients of each row, so that one
    learning rate suits the whole model.
    """

    def __init__(self, vocabulary_size: int, width: int, gain: float, std: float) -> None:
        super().__init__(vocabulary_size, width)
        self.gain = gain
        nn.init.normal_(self.weight, std=std / gain)

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.gain
