"""A `LocalModel` for tasks with `privacy.epsilon`, which trains by DP-SGD.

Each gradient is computed from one sample alone, in evaluation mode, by a model whose state is either public or an
output of earlier noisy steps. Nothing here may use the sample count, the class counts or statistics of the data.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain

import numpy as np
import torch
import xxhash
from torch import nn

from edge_client.training.local_model import LocalModel
from fedbn.errors import ModelError
from fedbn.models import introspection
from fedbn.models.input_scaler import StandardScaler
from fedbn.models.target_scaler import TargetScaler
from fedbn.privacy.mechanisms import SampledGaussian
from fedbn.task_types.base import Loss

_STDS_PER_RANGE = 4


class PrivateModel(LocalModel):
    def run_private_steps(self, mechanism: SampledGaussian, on_step: Callable[[int, int], bool]) -> None:
        """Take `min_steps` steps of DP-SGD on the shared weights, or fewer if `on_step` returns False.

        Each step is scaled to the root mean square `lr`, because dividing by the batch size would reveal the sample
        count.
        """
        hyperparameters, parameters = self.hyperparameters, self._select_parameters()
        sizes = [parameter.numel() for parameter in parameters]
        compute_gradient = partial(self._compute_gradient, parameters, hyperparameters.clip_norm)
        self.module.eval()
        for module in self.module.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for it in evaluation mode
                module.train()
        for step_index in range(hyperparameters.min_steps):
            with self._reject_state_changes():
                noisy_sum = mechanism.compute_noisy_sum(compute_gradient, len(self.dataset), sum(sizes))
            step = torch.from_numpy(noisy_sum * (hyperparameters.lr / np.sqrt(np.mean(noisy_sum**2)))).float()
            for parameter, values in zip(parameters, step.split(sizes), strict=True):
                parameter.detach().sub_(values.reshape(parameter.shape).to(parameter))
            if not on_step(step_index + 1, hyperparameters.min_steps):
                break
        self.module.eval()

    def run_fit_local_hooks(self) -> None:
        """Set the input scaler from `privacy.ranges`. Raises `ModelError` for any other `fit_local` hook."""
        ranges = self.task.privacy.ranges
        for name, module in self.module.named_modules():
            if isinstance(module, StandardScaler) and not self.task.model.is_custom:
                for index, input_name in enumerate(self.runner.modality.measurement_names):
                    if input_name is not None:
                        low, high = ranges[input_name]
                        module.mean[index], module.deviation[index] = (low + high) / 2, (high - low) / _STDS_PER_RANGE
            elif callable(getattr(module, "fit_local", None)):
                raise ModelError(
                    f"privacy.epsilon does not cover the fit_local hook of {name or 'the model'}, whose result depends "
                    "on all samples: replace it with constants"
                )
        self.trunk.clear_cache()

    def _select_parameters(self) -> list[torch.Tensor]:
        """Return the shared weights. Those of a target scaler are statistics, and keep their public initial value."""
        scalers = [module for module in self.module.modules() if isinstance(module, TargetScaler)]
        excluded = {parameter for scaler in scalers for parameter in scaler.parameters()}
        weights = [self.state_dict[tensor.name] for tensor in self.signature if tensor.role == "weight"]
        return [weight for weight in weights if weight.requires_grad and weight not in excluded]

    def _compute_gradient(self, parameters: list[torch.Tensor], clip_norm: float, index: int) -> np.ndarray:
        """Return the flattened gradient of sample `index`, in units of `clip_norm`."""
        self.governor.pause_if_hot()
        runner = self.trunk.tail_runner
        inputs, targets = runner.load_batch(self.tail_inputs, np.array([index]))
        loss = self.loss.compute(runner.forward(inputs), targets)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return (
            torch.cat([gradient.to_dense().flatten().float() for gradient in gradients]).numpy(force=True) / clip_norm
        )

    @contextmanager
    def _reject_state_changes(self) -> Iterator[None]:
        """Raise `ModelError` if a tensor of the model changes inside the context, which would couple samples."""
        previous_hashes = self._hash_tensors()
        yield
        for name, digest in self._hash_tensors().items():
            if digest != previous_hashes.get(name):
                raise ModelError(
                    f"privacy.epsilon does not cover this model, because its forward pass modifies {name!r} in "
                    "evaluation mode: remove that state from the model"
                )

    def _hash_tensors(self) -> dict[str, int]:
        return {
            name: xxhash.xxh3_64_intdigest(
                tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
            )
            for name, tensor in chain(self.module.named_parameters(), self.module.named_buffers())
        }

    def _select_batch_size(self, min_batch_size: int) -> int:
        with self._reject_state_changes():  # this is the model's first forward pass on the data
            return super()._select_batch_size(min_batch_size)

    def _create_loss(self) -> Loss:
        if (custom_loss := introspection.get_custom_loss(self.module)) is not None:
            return Loss(custom_loss)
        return self.task_type.create_loss(label_smoothing=0, balance=0, get_class_counts=None, corrects_bias=False)
