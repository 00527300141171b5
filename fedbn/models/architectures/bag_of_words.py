"""A linear classifier of low rank over the words of a text."""

from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.architectures.text_layers import ScaledEmbedding, trim_padding
from fedbn.models.layers import make_sequential
from fedbn.token_ids import PADDING

_WIDTH = 32


class _EmbeddingSum(nn.Module):
    """Divides the sum by the square root of the word count, so that its variance is independent of the length."""

    def __init__(self, bucket_count: int) -> None:
        super().__init__()
        self.words = ScaledEmbedding(bucket_count, _WIDTH, gain=16.0, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = trim_padding(tokens)
        embeddings = self.words(tokens)
        weights = (tokens != PADDING)[..., None].to(embeddings.dtype)
        return (embeddings * weights).sum(1) / weights.sum(1).clamp(min=1).sqrt()


def build_bag_of_words(data: DataConfig) -> nn.Sequential:
    return make_sequential(
        encoder=_EmbeddingSum(data.buckets),
        norm=nn.BatchNorm1d(_WIDTH, affine=False),
        dropout=nn.Dropout(0.5),
        head=nn.Linear(_WIDTH, data.output_size),
    )
