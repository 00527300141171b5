"""A multilayer perceptron for table rows."""

import torch
from torch import Tensor, nn

from fedbn.config.data import DataConfig
from fedbn.modalities.table.modality import get_numeric_mask
from fedbn.models.input_scaler import MAX_Z_SCORE, StandardScaler
from fedbn.models.layers import make_dense_block, make_sequential

_HIDDEN_SIZE = 64


class TableInput(nn.Module):
    """Standardizes numeric columns, imputes missing values with the local mean, and appends a missing-value mask."""

    def __init__(self, data: DataConfig) -> None:
        super().__init__()
        self.scaler = StandardScaler(get_numeric_mask(vars(data)))
        self.out_features = 2 * data.input_shape[0]

    def forward(self, rows: Tensor) -> Tensor:
        is_missing = rows.isnan()
        values = self.scaler(rows).masked_fill(is_missing, 0.0)
        if self.scaler.limit is None:
            values = values.clamp(-MAX_Z_SCORE, MAX_Z_SCORE)
        return torch.cat([values, is_missing.to(values.dtype)], dim=1)


class SkipSequential(nn.Sequential):
    """Appends its `skip_size` inputs to its outputs, so that the next layer can represent a linear function exactly."""

    def __init__(self, skip_size: int, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.skip_size = skip_size

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([super().forward(inputs), inputs], dim=1)


def build_mlp(data: DataConfig) -> nn.Sequential:
    input_layer = TableInput(data)
    # Dropout biases a continuous prediction toward its mean, so only classifiers use it.
    dropout = 0.3 if data.get_task_type().has_class_labels else 0.0
    # A stored run with `decoder_version` 1 keeps the tensor shapes that it started with.
    has_skip = data.get_task_type().has_continuous_targets and data.decoder_version > 1
    skip_size = input_layer.out_features if has_skip else 0
    layers = [
        make_dense_block(input_layer.out_features, _HIDDEN_SIZE),
        nn.Dropout(dropout),
        make_dense_block(_HIDDEN_SIZE, _HIDDEN_SIZE),
        nn.Dropout(dropout),
    ]
    return make_sequential(
        cells=input_layer,
        hidden=SkipSequential(skip_size, *layers) if has_skip else nn.Sequential(*layers),
        head=nn.Linear(_HIDDEN_SIZE + skip_size, data.output_size),
    )
