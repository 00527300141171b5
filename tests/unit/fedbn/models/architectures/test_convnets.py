import torch
from torch.nn import functional

from fedbn.model_factory import build_model
from fedbn.models.architectures.convnets import HalfAbsReLU
from fedbn.task import parse_task


def test_cnn_small_first_layer_is_inversion_invariant_in_half_of_channels():
    images = {"kind": "image", "shape": [3, 28, 28], "classes": ["a", "b"]}
    model = build_model(parse_task({"data": images, "model": {"name": "cnn-small"}}))
    first_layer = torch.nn.Sequential(model.scaler, model.background, model.features[0])
    pixels = torch.rand(4, 3, 28, 28) * 255
    difference = (first_layer(pixels) - first_layer(255 - pixels)).abs().amax((0, 2, 3))
    assert (difference < 1e-4).sum() == 16 == (difference > 1).sum()


def test_half_abs_relu_matches_prelu_in_value_and_gradient():
    maps, upstream = torch.randn(3, 6, 5, 5, requires_grad=True), torch.randn(3, 6, 5, 5)
    actual, expected = HalfAbsReLU(6)(maps), functional.prelu(maps, torch.tensor([-1.0, -1, -1, 0, 0, 0]))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, maps, upstream) for output in (actual, expected)))
