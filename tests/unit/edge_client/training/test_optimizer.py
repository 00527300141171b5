import torch
from torch import nn

from edge_client.training.optimizer import Optimizer
from fedbn.config.hyperparameters import Hyperparameters


def test_bfloat16_momentum_approximates_torch_sgd():
    generator = torch.Generator().manual_seed(0)
    initial_weight = torch.randn(1100, 2000, generator=generator)
    actual, expected = nn.Parameter(initial_weight.clone()), nn.Parameter(initial_weight.clone())
    optimizer = Optimizer({actual: 1}, Hyperparameters(weight_decay=0.1))
    reference = torch.optim.SGD([expected], 0.05, momentum=0.9, weight_decay=0.1)
    for _ in range(10):
        expected.grad = torch.randn(initial_weight.shape, generator=generator)
        actual.grad = expected.grad.clone()
        optimizer.step(0.05)
        reference.step()
    assert 0 < (actual - expected).norm() < 0.005 * (expected - initial_weight).norm()
