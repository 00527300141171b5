"""An anchor-free detector on the feature maps of an image classifier: a feature pyramid, and one box for each cell."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbn.config.data import DataConfig
from fedbn.models.architectures.backbone import Backbone, split_feature_maps
from fedbn.models.layers import TaskHead, make_sequential
from fedbn.task_types.object_detection.boxes import STRIDES, make_cell_grid

_CHANNEL_COUNT = 32
_INITIAL_BOX_CELLS = 4.5  # the width and the height of an untrained box
_MAX_LOG_SIZE = 4.0
_INITIAL_SCORE = 0.01


def build_detector(classifier: nn.Module, data: DataConfig) -> nn.Sequential:
    """Return a detector whose backbone is the convolutional part of `classifier`."""
    backbone = Backbone(classifier, data.input_shape, STRIDES)
    return make_sequential(backbone=backbone, head=_DetectionHead(backbone.feature_shapes, data))


def _make_conv_norm(in_channels: int, kernel_size: int) -> nn.Sequential:
    conv = nn.Conv2d(in_channels, _CHANNEL_COUNT, kernel_size, padding=kernel_size // 2, bias=False)
    return make_sequential(conv=conv, norm=nn.BatchNorm2d(_CHANNEL_COUNT))


class _PyramidLevel(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.lateral = _make_conv_norm(in_channels, 1)
        self.residual = _make_conv_norm(_CHANNEL_COUNT, 3)

    def forward(self, feature_map: Tensor, coarser_output: Tensor | None) -> Tensor:
        x = self.lateral(feature_map)
        if coarser_output is not None:
            x = x + functional.interpolate(coarser_output, scale_factor=2.0, mode="bilinear")
        return x + self.residual(x.relu())


class _DetectionHead(TaskHead):
    cells: Tensor

    def __init__(self, feature_shapes: list[tuple[int, ...]], data: DataConfig) -> None:
        super().__init__()
        self._feature_shapes = feature_shapes
        self.levels = nn.ModuleList(_PyramidLevel(shape[0]) for shape in feature_shapes)
        self.predictor = nn.Linear(_CHANNEL_COUNT, 4 + data.output_size)
        nn.init.normal_(self.predictor.weight, std=0.01)
        nn.init.zeros_(self.predictor.bias)
        nn.init.constant_(self.predictor.bias[4:], math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE)))
        self.register_buffer("cells", torch.from_numpy(make_cell_grid(data.input_shape)), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        feature_maps, output = split_feature_maps(features, self._feature_shapes), None
        cell_features: list[Tensor] = []
        for level in reversed(self.levels):
            output = level(feature_maps.pop(), output)
            cell_features.insert(0, output.relu().permute(0, 2, 3, 1).flatten(1, 2))
        return self._decode_boxes(self.predictor(torch.cat(cell_features, 1)).float())

    def _decode_boxes(self, predictions: Tensor) -> Tensor:
        """Convert each cell's center offset and logarithmic size to corner coordinates."""
        offsets, log_sizes, logits = predictions.split([2, 2, self.predictor.out_features - 4], 2)
        centers = self.cells[:, :2] + offsets * self.cells[:, 2:]
        half_sizes = log_sizes.clamp(max=_MAX_LOG_SIZE).exp() * (self.cells[:, 2:] * _INITIAL_BOX_CELLS / 2)
        return torch.cat([centers - half_sizes, centers + half_sizes, logits], 2)
