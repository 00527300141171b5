"""The training loop: gradient steps on a subset of the model's parameters."""

import math
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from edge_client.training.model_runner import ModelRunner, TensorBatch
from edge_client.training.optimizer import Optimizer
from edge_client.training.schedule import compute_learning_rate
from fedbn.config.hyperparameters import Hyperparameters
from fedbn.errors import DivergenceError
from fedbn.methods.base import Method
from fedbn.task_types.base import Loss, MetricAccumulator


class TrainingLoop:
    """Trains the parameters in `lr_scales`, and applies the method's proximal term to `proximal_parameters`."""

    def __init__(
        self,
        runner: ModelRunner,
        loss: Loss,
        method: Method,
        hyperparameters: Hyperparameters,
        lr_scales: dict[nn.Parameter, float],
        proximal_parameters: list[nn.Parameter],
    ) -> None:
        self._runner = runner
        self._loss = loss
        self._method = method
        self._hyperparameters = hyperparameters
        self._parameters = list(lr_scales)
        self._optimizer = Optimizer(lr_scales, hyperparameters)
        self._proximal_centers = {
            parameter: parameter.detach().clone() for parameter in proximal_parameters if method.proximal_mu
        }
        self._loss_scale = runner.accelerator.initial_loss_scale

    def run_steps(
        self, batches: Iterable[TensorBatch], progress_values: Iterable[float], metrics: MetricAccumulator
    ) -> Iterator[float]:
        """Take one step for each of `progress_values`, the inputs of the learning rate schedule, and yield its loss."""
        if self._parameters:
            for progress, (inputs, targets) in zip(progress_values, batches, strict=False):
                yield self._run_step(inputs, targets, compute_learning_rate(self._hyperparameters, progress), metrics)

    def _run_step(self, inputs: torch.Tensor, targets: torch.Tensor, lr: float, metrics: MetricAccumulator) -> float:
        with self._runner.accelerator.autocast():
            outputs = self._runner.forward(inputs)
        loss = self._loss.compute(outputs, targets)
        if not math.isfinite(loss_value := loss.item()):
            raise DivergenceError(
                f"training diverged, with a loss of {loss_value}: lower train.lr, now {self._hyperparameters.lr}"
            )
        metrics.update(outputs, targets)
        (loss * self._loss_scale).backward()
        if self._unscale_and_clip_gradients():
            self._add_proximal_gradients()
            self._method.adjust_gradients(self._runner.model)
            self._optimizer.step(lr)
        else:
            self._runner.model.zero_grad()
        return loss_value

    @torch.no_grad()
    def _unscale_and_clip_gradients(self) -> bool:
        """Divide the gradients by the loss scale and clip them. Return False if they overflowed or there are none."""
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        if not gradients:
            return False
        norm = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients]).norm().item()
        if not math.isfinite(norm):
            if self._loss_scale <= 1:
                raise DivergenceError("training diverged, with gradients that are not finite: lower train.lr")
            self._loss_scale /= 4
            return False
        max_norm = self._hyperparameters.clip_norm
        divisor = max(self._loss_scale, norm / max_norm) if max_norm else self._loss_scale
        if divisor != 1:
            for gradient in gradients:
                gradient.div_(divisor)
        return True

    @torch.no_grad()
    def _add_proximal_gradients(self) -> None:
        for parameter, center in self._proximal_centers.items():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - center, alpha=self._method.proximal_mu)


@contextmanager
def freeze_other_parameters(
    model: nn.Module, trainable_parameters: Container[nn.Parameter], frozen_layers: Iterable[nn.Module]
) -> Iterator[None]:
    """Inside the context, `model` is in training mode and only `trainable_parameters` require gradients.

    The modules in `frozen_layers` stay in evaluation mode.
    """
    frozen_parameters = [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and parameter not in trainable_parameters
    ]
    model.train()
    for layer in frozen_layers:
        layer.training = False
    for parameter in frozen_parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen_parameters:
            parameter.requires_grad_(True)
        model.zero_grad()
        model.eval()
