"""A Transformer encoder for text."""

import torch
from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.architectures.text_layers import ScaledEmbedding, apply_to_unpadded, trim_padding
from fedbn.models.layers import make_sequential
from fedbn.token_ids import PADDING


class _EncoderBlock(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.head_width = head_count, width // head_count
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed_forward = make_sequential(
            expand=nn.Linear(width, 2 * width, bias=False),
            norm=nn.BatchNorm1d(2 * width),
            relu=nn.ReLU(),
            reduce=nn.Linear(2 * width, width),
        )
        # Zero initialization makes the block the identity, so training starts from a data-efficient bag of words.
        for output_layer in (self.mix, self.feed_forward[-1]):
            for parameter in output_layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, token_mask: Tensor) -> Tensor:
        projected = self.query_key_value(x).reshape(-1, x.shape[1], 3, self.head_count, self.head_width)
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind(0)
        attention_logits = (query @ key.transpose(2, 3)) * self.head_width**-0.5
        attention = attention_logits.masked_fill(~token_mask[:, None, None, :], -1e4).softmax(-1)
        x = x + self.mix((attention @ value).transpose(1, 2).flatten(2))
        return x + apply_to_unpadded(self.feed_forward, x, token_mask)


class _Encoder(nn.Module):
    def __init__(self, data: DataConfig, width: int) -> None:
        super().__init__()
        self.words = ScaledEmbedding(data.buckets, width, gain=8.0, std=0.05)
        self.positions = nn.Parameter(0.02 * torch.randn(data.input_shape[0], width))
        self.dropout = nn.Dropout(0.3)
        self.blocks = nn.ModuleList(_EncoderBlock(width, head_count=2) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = trim_padding(tokens)
        token_mask = tokens != PADDING
        x = self.dropout(self.words(tokens)) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, token_mask)
        weights = token_mask[..., None].to(x.dtype)
        return (x * weights).sum(1) / weights.sum(1).clamp(min=1)


def build_transformer(data: DataConfig) -> nn.Sequential:
    width = 32
    return make_sequential(encoder=_Encoder(data, width), head=nn.Linear(width, data.output_size))
