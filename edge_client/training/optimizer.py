"""SGD and AdamW, implemented here because constructing a `torch.optim` optimizer imports 73 MB of compiler modules.

An optimizer lasts for one phase of one round, so its state is neither kept in memory nor stored between rounds.
"""

import torch
from torch import nn

from fedbn.config.hyperparameters import Hyperparameters

_ADAM_BETA2 = 0.999
_ADAM_EPSILON = 1e-8
# Larger CPU tensors store their SGD momentum in bfloat16, whose 8-bit precision suffices for a mean of noisy gradients.
_MAX_FLOAT32_MOMENTUM_SIZE = 1 << 21
_CHUNK_SIZE = 1 << 17


def count_parameter_copies(hyperparameters: Hyperparameters) -> int:
    """Return the maximum number of parameter-sized buffers that a step allocates, including the gradients."""
    return 4 if hyperparameters.optimizer == "adam" else 2 if hyperparameters.momentum else 1


class Optimizer:
    """`lr_scales` maps each trainable parameter to its multiplier of the learning rate."""

    def __init__(self, lr_scales: dict[nn.Parameter, float], hyperparameters: Hyperparameters) -> None:
        self._lr_scales = lr_scales
        self._momentum = hyperparameters.momentum
        self._weight_decay = hyperparameters.weight_decay
        self._is_adam = hyperparameters.optimizer == "adam"
        self._first_moments: dict[nn.Parameter, torch.Tensor] = {}
        self._second_moments: dict[nn.Parameter, torch.Tensor] = {}
        self._step_count = 0

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Apply the gradients with the learning rate `lr`, and free them."""
        self._step_count += 1
        apply_update = self._apply_adam if self._is_adam else self._apply_sgd
        for parameter, lr_scale in self._lr_scales.items():
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                # Scales and biases are exempt from weight decay, because zero is not a neutral value for them.
                apply_update(parameter, gradient, lr * lr_scale, self._weight_decay if parameter.dim() > 1 else 0)

    def _apply_sgd(self, parameter: nn.Parameter, gradient: torch.Tensor, lr: float, weight_decay: float) -> None:
        if not self._momentum:
            parameter.sub_(gradient.add_(parameter, alpha=weight_decay), alpha=lr)
            return
        is_large = parameter.is_cpu and parameter.numel() > _MAX_FLOAT32_MOMENTUM_SIZE
        if parameter not in self._first_moments:
            self._first_moments[parameter] = torch.zeros_like(parameter, dtype=torch.bfloat16 if is_large else None)
        tensors = (parameter, gradient, self._first_moments[parameter])
        # torch upcasts a whole bfloat16 operand before adding, so use chunks that fit in the CPU cache.
        chunk_count = parameter.numel() // _CHUNK_SIZE
        chunks = zip(*(tensor.chunk(chunk_count) for tensor in tensors), strict=True) if is_large else [tensors]
        for weights, update, first_moment in chunks:
            first_moment.copy_(update.add_(weights, alpha=weight_decay).add_(first_moment, alpha=self._momentum))
            weights.sub_(update, alpha=lr)

    def _apply_adam(self, parameter: nn.Parameter, gradient: torch.Tensor, lr: float, weight_decay: float) -> None:
        if parameter not in self._first_moments:
            self._first_moments[parameter] = torch.zeros_like(parameter)
            self._second_moments[parameter] = torch.zeros_like(parameter)
        first_moment = self._first_moments[parameter].lerp_(gradient, 1 - self._momentum)
        second_moment = self._second_moments[parameter].mul_(_ADAM_BETA2)
        second_moment.addcmul_(gradient, gradient, value=1 - _ADAM_BETA2)
        bias_correction = 1 - _ADAM_BETA2**self._step_count
        denominator = torch.div(second_moment, bias_correction, out=gradient).sqrt_().add_(_ADAM_EPSILON)
        if weight_decay:
            parameter.mul_(1 - lr * weight_decay)
        parameter.addcdiv_(first_moment, denominator, value=-lr / (1 - self._momentum**self._step_count))
