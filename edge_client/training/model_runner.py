"""Transfers batches to the accelerator and runs forward passes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import nn

from edge_client.data.datasets import BatchDataset
from edge_client.training.accelerator import Accelerator
from edge_client.training.schedule import make_sequential_batches
from fedbn.modalities.base import Modality
from fedbn.models.introspection import find_fit_local_hooks, move_model

TensorBatch = tuple[torch.Tensor, torch.Tensor]


class ModelRunner:
    """Moves `model` to `accelerator` and runs it. `run_batches` calls `before_batch` before each forward pass.

    `input_dtype` replaces that of `modality`, for a model whose inputs are features.
    """

    def __init__(
        self,
        model: nn.Module,
        modality: Modality,
        accelerator: Accelerator,
        before_batch: Callable[[], None],
        input_dtype: str | None = None,
    ) -> None:
        self.model = move_model(model, accelerator.device)
        self.modality = modality
        self.accelerator = accelerator
        self._before_batch = before_batch
        self._input_dtype = input_dtype or modality.input_dtype
        self._uses_channels_last = modality.prefers_channels_last

    def with_model(self, model: nn.Module, input_dtype: str | None = None) -> "ModelRunner":
        """Return a runner with the same settings for `model`, which is a part of this runner's model."""
        return ModelRunner(model, self.modality, self.accelerator, self._before_batch, input_dtype)

    def convert_inputs(self, inputs: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(inputs, self._input_dtype, order="C")).to(self.accelerator.device)

    def load_batch(self, dataset: BatchDataset, indices: np.ndarray) -> TensorBatch:
        """Return the raw inputs and the targets at `indices`. The targets are empty if `dataset` is unlabeled."""
        inputs, targets = dataset.get_batch(indices)
        device = self.accelerator.device
        return self.convert_inputs(inputs), torch.empty(0) if targets is None else torch.tensor(targets, device=device)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # Convolutions follow the memory format of their inputs, so the weights can stay contiguous for the codec.
        if self._uses_channels_last and inputs.dim() == 4:
            inputs = inputs.to(memory_format=torch.channels_last)
        return self.model(inputs).float()

    @torch.no_grad()
    def run_batches(
        self, dataset: BatchDataset, batch_indices: Iterable[np.ndarray], augmentations: Sequence[str] = ()
    ) -> Iterator[TensorBatch]:
        """Yield the outputs and the targets of each batch, computed in float32 and without gradients."""
        for indices in batch_indices:
            self._before_batch()
            inputs, targets = self.load_batch(dataset, indices)
            yield self.forward(self.modality.augment_batch(inputs, augmentations)), targets

    def capture_layer_inputs(
        self, layer: nn.Module, dataset: BatchDataset, batch_indices: Iterable[np.ndarray]
    ) -> Iterator[TensorBatch]:
        """Yield the input of `layer` and the targets for each batch, in evaluation mode."""
        self.model.eval()
        captured_inputs: list[torch.Tensor] = []
        with layer.register_forward_pre_hook(lambda _, arguments: captured_inputs.append(arguments[0])):
            for _, targets in self.run_batches(dataset, batch_indices):
                yield captured_inputs.pop(), targets

    def measure_activation_bytes(self, dataset: BatchDataset) -> int:
        """Return the bytes per sample that autograd saves. Disables channels-last if the model does not support it."""
        inputs, _ = self.load_batch(dataset, np.array([0, len(dataset) - 1]))
        storage_sizes: dict[int, int] = {}

        def record_storage(tensor: torch.Tensor) -> torch.Tensor:
            storage_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        self.model.eval()
        try:
            with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
                outputs = self.forward(inputs)
        except RuntimeError:
            if not self._uses_channels_last:
                raise
            self._uses_channels_last = False  # `view` on a feature map requires the contiguous format
            return self.measure_activation_bytes(dataset)
        for parameter in self.model.parameters():
            storage_sizes.pop(parameter.untyped_storage().data_ptr(), None)
        return (sum(storage_sizes.values()) + outputs.nbytes) // 2

    @torch.no_grad()
    def run_fit_local_hooks(self, dataset: BatchDataset, batch_size: int) -> None:
        """Pass the input batches of `dataset` to the `fit_local` hook of each module that has one."""
        for fit_local in find_fit_local_hooks(self.model):
            batch_indices = make_sequential_batches(len(dataset), batch_size)
            fit_local(self.load_batch(dataset, indices)[0] for indices in batch_indices)
