import numpy as np
import pytest
import torch
from torch import nn

from fedbn.methods.weight_standardization import clip_gradients_adaptively, standardize_convolutions


@pytest.mark.parametrize("layer", [nn.Conv1d(4, 6, 3), nn.Conv2d(4, 6, 3, groups=2), nn.Conv3d(2, 6, 2)])
def test_standardized_filter_has_zero_sum_and_norm_of_gain(layer):
    standardize_convolutions(layer)
    layer.gain.data = torch.linspace(-2, 3, 6)
    filters = layer.weight.detach().flatten(1)
    np.testing.assert_allclose(filters.sum(1), 0, atol=1e-5)
    np.testing.assert_allclose(filters.norm(dim=1), layer.gain.detach().abs(), atol=1e-5)


def test_standardization_propagates_gradients():
    layer = standardize_convolutions(nn.Conv2d(2, 3, 3))
    layer(torch.randn(2, 2, 5, 5)).square().sum().backward()
    raw = dict(layer.named_parameters())["weight"]
    # The output is invariant to a shift or a scaling of a raw filter, so the gradient is orthogonal to both.
    np.testing.assert_allclose(raw.grad.flatten(1).sum(1), 0, atol=1e-3)
    np.testing.assert_allclose((raw.grad * raw.detach()).flatten(1).sum(1), 0, atol=1e-3)
    assert raw.grad.abs().max() > 0.1


def test_adaptive_clipping_bounds_rows_except_small_gradients_and_head():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    model[0].weight.data = torch.tensor([[3.0, 4], [3, 4], [0, 0]])
    model[0].weight.grad = torch.tensor([[6.0, 8], [0.1, 0.2], [1, 0]])
    model[0].bias.data, model[0].bias.grad = torch.tensor([0.0, 6, 8]), torch.tensor([3.0, 4, 0])
    model[1].weight.grad = torch.full((1, 3), 100.0)
    clip_gradients_adaptively(model, 0.1)
    np.testing.assert_allclose(model[0].weight.grad, [[0.3, 0.4], [0.1, 0.2], [1e-4, 0]], rtol=1e-6)
    np.testing.assert_allclose(model[0].bias.grad, [0.6, 0.8, 0], rtol=1e-6)
    assert (model[1].weight.grad == 100).all()
