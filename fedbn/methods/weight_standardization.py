"""Scaled weight standardization and adaptive gradient clipping, as in NFNets (Brock et al. 2021)."""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn

from fedbn.models.introspection import CONVOLUTIONS, find_head

_MIN_SQUARED_FILTER_NORM = 1e-4
_MIN_WEIGHT_NORM = 1e-3
_MIN_GRADIENT_NORM = 1e-6


class _WeightStandardizationMixin(nn.Module):
    """Makes a convolution's `weight` attribute return standardized values, while the parameter stays unmodified.

    `torch.nn.utils.parametrize` would rename the parameter, so that it would not match pretrained checkpoints.
    """

    gain: nn.Parameter

    @property
    def weight(self) -> torch.Tensor:
        raw_weight: Any = self._parameters["weight"]
        filter_dims = tuple(range(1, raw_weight.dim()))
        centered = raw_weight - raw_weight.mean(filter_dims, keepdim=True)
        squared_norm = centered.square().sum(filter_dims, keepdim=True)
        return centered * (squared_norm.clamp(min=_MIN_SQUARED_FILTER_NORM).rsqrt() * self.gain.view_as(squared_norm))


@cache
def _get_standardized_class(base_class: type) -> type:
    return type(f"Standardized{base_class.__name__}", (_WeightStandardizationMixin, base_class), {})


def standardize_convolutions(model: nn.Module) -> nn.Module:
    """Add weight standardization to the convolutions of `model` in place, and return `model`."""
    for layer in model.modules():
        # A filter with a single value would be standardized to zero.
        if isinstance(layer, CONVOLUTIONS) and layer.weight[0].numel() > 1:
            layer.gain = nn.Parameter(torch.ones(layer.out_channels))
            if layer.bias is None:  # replaces the bias of the removed BatchNorm layer
                layer.bias = nn.Parameter(torch.zeros(layer.out_channels))
            base_class: type = type(layer)
            layer.__class__ = _get_standardized_class(base_class)
    return model


def fold_weight_standardization(model: nn.Module) -> nn.Module:
    """Return a copy of `model` with standard convolutions whose parameters are the standardized weights."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, _WeightStandardizationMixin):
            weight = nn.Parameter(layer.weight.detach())
            layer.__class__ = type(layer).__bases__[1]
            del layer.gain
            layer.register_parameter("weight", weight)
    return model


@torch.no_grad()
def clip_gradients_adaptively(model: nn.Module, threshold: float) -> None:
    """Clip each output unit's gradient norm to `threshold` times its weight norm, except for the head's weight."""
    head_weight = getattr(find_head(model), "_parameters", {}).get("weight")
    for parameter in model.parameters():
        if parameter.grad is not None and parameter is not head_weight:
            max_norms = threshold * _compute_unit_norms(parameter).clamp(min=_MIN_WEIGHT_NORM)
            gradient_norms = _compute_unit_norms(parameter.grad).clamp(min=_MIN_GRADIENT_NORM)
            parameter.grad.mul_((max_norms / gradient_norms).clamp(max=1))


def _compute_unit_norms(tensor: torch.Tensor) -> torch.Tensor:
    """Return the L2 norm of each output row of `tensor`. A vector counts as one row."""
    return torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.dim())) or None, keepdim=True)
