"""Records the input statistics of BatchNorm layers without changing their outputs."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


class RunningMoments:
    """The per-channel mean and biased variance, pooled exactly over any number of batches."""

    def __init__(self) -> None:
        self.value_count = 0
        self.mean = torch.zeros(())
        self.variance = torch.zeros(())

    def add_batch(self, layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Pool the moments of `inputs[0]`. The signature is that of a forward pre-hook."""
        values = inputs[0].detach().float()
        value_count = values.numel() // values.shape[1]
        if value_count:
            reduced_dims = [0, *range(2, values.dim())]
            mean = values.mean(reduced_dims, keepdim=True)
            variance = (values - mean).square_().mean(reduced_dims)  # several times faster than torch.var_mean
            self.value_count += value_count
            weight = value_count / self.value_count
            delta = mean.flatten() - self.mean
            self.mean = self.mean + weight * delta
            self.variance = (1 - weight) * self.variance + weight * variance + weight * (1 - weight) * delta.square()

    def write_running_statistics(self, layer: Any) -> None:
        """Overwrite the running statistics of the BatchNorm `layer`, unless no value was recorded."""
        if self.value_count:
            layer.running_mean.copy_(self.mean)
            layer.running_var.copy_(self.variance)


@contextmanager
def record_input_moments(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, RunningMoments]]:
    """Yield the moments of the inputs that each of `layers` receives inside the context."""
    moments = {name: RunningMoments() for name in layers}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(moments[name].add_batch))
        yield moments
