"""An LSTM language model."""

from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.models.architectures.text_layers import ScaledEmbedding, apply_to_unpadded
from fedbn.models.layers import make_sequential
from fedbn.token_ids import FIRST_WORD, PADDING


class _LanguageModel(nn.Module):
    def __init__(self, data: DataConfig, width: int, hidden_size: int) -> None:
        super().__init__()
        self.words = ScaledEmbedding(FIRST_WORD + data.output_size, width, gain=8.0, std=0.3)
        self.lstm = nn.LSTM(width, hidden_size, batch_first=True)
        self.output = make_sequential(
            norm=nn.BatchNorm1d(hidden_size), dropout=nn.Dropout(0.3), head=nn.Linear(hidden_size, data.output_size)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.words(tokens))
        return apply_to_unpadded(self.output, states, tokens != PADDING)


def build_lstm(data: DataConfig) -> nn.Module:
    """Build an LSTM that returns the next-word logits at each position, with shape [N, L, vocabulary]."""
    return _LanguageModel(data, width=64, hidden_size=96)
