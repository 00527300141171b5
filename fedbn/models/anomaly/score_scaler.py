"""The last layer of every model whose output is an anomaly score."""

import torch
from torch import Tensor, nn

from fedbn.models.introspection import get_custom_loss
from fedbn.models.layers import make_sequential


class ScoreScaler(nn.Module):
    """In evaluation mode, divides scores by the client's `threshold`. That is a buffer, so it is never uploaded."""

    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.ones(1))

    def forward(self, scores: Tensor) -> Tensor:
        return scores if self.training else scores / self.threshold


def append_score_scaler(model: nn.Module) -> nn.Sequential:
    """Return the custom `model`, which computes an error for each sample, followed by a `ScoreScaler`."""
    scaled_model = make_sequential(model=model, scaler=ScoreScaler())
    vars(scaled_model)["loss"] = get_custom_loss(model)
    return scaled_model
