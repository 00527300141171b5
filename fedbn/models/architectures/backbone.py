"""Turns an image classifier into an extractor of feature maps."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedbn.errors import ModelError
from fedbn.models.introspection import flatten_sequential


class Backbone(nn.Module):
    """The stages of `classifier` up to its last block at `strides[-1]`, with the same tensor names.

    It returns the feature maps at the ascending `strides` as one vector for each image, so that they can be cached.
    """

    def __init__(self, classifier: nn.Module, input_shape: tuple[int, ...], strides: Sequence[int]) -> None:
        super().__init__()
        stages = flatten_sequential(classifier)
        shapes = _measure_output_shapes(classifier, stages, input_shape)
        self._output_indices = []
        for stride in strides:
            size = tuple(math.ceil(side / stride) for side in input_shape[1:])
            indices = [index for index, shape in enumerate(shapes) if shape[1:] == size]
            if not indices:
                raise ModelError(
                    f"model.name: this task needs a sequential model with a feature map at stride {stride}: "
                    "use mobilenet-v2 or resnet18"
                )
            # The single layers after the last block widen its features for classification.
            block_indices = [index for index in indices if list(stages[index].children())]
            self._output_indices.append((block_indices or indices)[-1])
        self.feature_shapes = [shapes[index] for index in self._output_indices]
        for name, stage in _remove_stages(classifier, stages[self._output_indices[-1] + 1 :]).named_children():
            self.add_module(name, stage)

    def forward(self, x: Tensor) -> Tensor:
        features = []
        for index, stage in enumerate(flatten_sequential(nn.Sequential(*self.children()))):
            x = stage(x)
            if index in self._output_indices:
                features.append(x.flatten(1))
        return torch.cat(features, 1)


def split_feature_maps(features: Tensor, feature_shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Return the feature maps in `features`, the output of a `Backbone` that has `feature_shapes`."""
    vectors = features.split([math.prod(shape) for shape in feature_shapes], 1)
    return [
        vector.reshape(-1, *shape).contiguous(memory_format=torch.channels_last)
        for vector, shape in zip(vectors, feature_shapes, strict=True)
    ]


@torch.no_grad()
def _measure_output_shapes(model: nn.Module, stages: list[nn.Module], shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    x, shapes = torch.zeros(1, *shape), []
    model.eval()
    for stage in stages:
        x = stage(x)
        shapes.append(tuple(x.shape[1:]))
    model.train()
    return shapes


def _remove_stages(model: nn.Module, stages: list[nn.Module]) -> nn.Module:
    """Return the nested Sequential `model` without `stages`."""
    if type(model) is not nn.Sequential:
        return model
    children = ((name, _remove_stages(child, stages)) for name, child in model.named_children() if child not in stages)
    return nn.Sequential(OrderedDict(children))
