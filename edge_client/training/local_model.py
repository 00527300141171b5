"""One client's model, data and settings, which training and personalization operate on."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from edge_client.data.datasets import BatchDataset
from edge_client.data.validation import split_validation
from edge_client.training import schedule
from edge_client.training.accelerator import Accelerator
from edge_client.training.augmentation_screen import select_safe_augmentations
from edge_client.training.batch_size import select_batch_size
from edge_client.training.evaluation import evaluate_model
from edge_client.training.model_runner import ModelRunner
from edge_client.training.optimizer import count_parameter_copies
from edge_client.training.regression import fit_target_scaler
from edge_client.training.trunk import Trunk
from fedbn.errors import DataError
from fedbn.model_factory import ModelSource, assemble_model
from fedbn.models import introspection
from fedbn.task import Task
from fedbn.task_types.base import Loss, MetricAccumulator
from fedbn.tensors import TensorInfo, Tensors
from firmware_profiles.governor import ThermalGovernor
from firmware_profiles.profile import Profile

TensorFilter = Callable[[TensorInfo], bool]

_READ_BATCH_SIZE = 64


class LocalModel:
    """Builds the task's model for the training split `dataset`, and derives the client's batch size and loss.

    `tail_inputs` and `validation_tail_inputs` are the inputs of the trained layers: the outputs of the frozen trunk, or
    the samples themselves if there is none.

    Raises `FedbnError` if the client cannot run the task with its data or its memory.
    """

    def __init__(
        self,
        task: Task,
        dataset: BatchDataset,
        client_id: str,
        source: ModelSource,
        profile: Profile,
        cache_directory: Path | None,
    ) -> None:
        self.task = task
        self.dataset, self.validation = split_validation(task, dataset)
        self.task_type = task.data.get_task_type()
        self.method = task.create_method()
        self.hyperparameters = self.method.hyperparameters
        self.governor = ThermalGovernor(profile)
        self._client_seed = zlib.crc32(client_id.encode())

        accelerator = Accelerator(profile, self.hyperparameters.precision)
        model = assemble_model(task, source)
        self.runner = ModelRunner(model, task.data.get_modality(), accelerator, self.governor.pause_if_hot)
        self.module = self.runner.model
        self.signature = introspection.get_signature(self.module, task.model.trainable_scope)
        self.method.validate_model(self.signature)
        self.state_dict = introspection.get_state_dict(self.module)
        self._frozen_names = {tensor.name for tensor in self.signature if tensor.is_frozen}
        self.frozen_layers = self._freeze_layers()

        min_batch_size = 2 if introspection.find_batch_norms(self.module) else 1
        self._validate_dataset(min_batch_size)
        self.augmentations = self._select_augmentations()
        self.trunk = Trunk(self.runner, cache_directory, is_enabled=bool(self._frozen_names))
        self.tail_inputs = self.trunk.transform(self.dataset, self.augmentations, is_cached=True)
        self.validation_tail_inputs = self.validation and self.trunk.transform(self.validation, is_cached=True)
        self.run_fit_local_hooks()
        self.batch_size = self._select_batch_size(min_batch_size)
        self.steps_per_round = schedule.get_steps_per_round(self.hyperparameters, len(self.dataset), self.batch_size)
        max_fan_in = introspection.get_max_fan_in(self.module)
        self.hyperparameters = self.hyperparameters.scale_for_client(self.steps_per_round, max_fan_in)
        self.local_bias_name = self._find_local_bias_name()
        self.loss = self._create_loss()
        self.ridge_head = self.method.find_closed_form_head(self.signature)
        if self.ridge_head is not None:  # zero marks a local head that `initialize_local_head` has yet to solve
            self.state_dict[self.ridge_head.weight.name].detach().zero_()

    @cached_property
    def class_indices(self) -> np.ndarray:
        batch_indices = schedule.make_sequential_batches(len(self.dataset), _READ_BATCH_SIZE)
        return np.concatenate([np.asarray(self.dataset.get_batch(indices)[1]) for indices in batch_indices])

    @cached_property
    def class_counts(self) -> np.ndarray:
        """The number of training samples per class, or a single zero if the data has no class labels."""
        if self.dataset.is_labeled and self.task_type.has_class_labels:
            return np.bincount(self.class_indices, minlength=self.task.data.output_size)
        return np.zeros(1, np.int64)

    @property
    def lacks_classes(self) -> bool:
        """Whether the data has class labels, and no sample of some class."""
        return bool(self.class_counts.any()) and not self.class_counts.all()

    @cached_property
    def estimates_local_statistics(self) -> bool:
        """Whether the BatchNorm statistics come from this client's data alone."""
        has_local_statistics = self.has_local_tensor(lambda tensor: tensor.is_statistic)
        return has_local_statistics and not self.hyperparameters.freezes_statistics

    @property
    def has_initial_statistics(self) -> bool:
        """Whether the model has BatchNorm statistics to estimate, and none has been updated from data yet."""
        layers = self.get_unfrozen_batch_norms()
        return bool(layers) and not any(layer.num_batches_tracked for layer in layers)

    def get_tensors(self) -> Tensors:
        return introspection.convert_to_arrays(self.state_dict)

    def load_tensors(self, tensors: Tensors) -> None:
        introspection.copy_into_state_dict(self.state_dict, tensors)
        if not self._frozen_names.isdisjoint(tensors):
            self.trunk.clear_cache()

    def blend_tensors(self, tensors: Tensors, fraction: float) -> None:
        """Move the model's tensors by `fraction` of the distance to `tensors`."""
        current = self.get_tensors()
        self.load_tensors({name: (1 - fraction) * current[name] + fraction * array for name, array in tensors.items()})

    def copy_unfrozen_tensors(self) -> Tensors:
        return {name: array.copy() for name, array in self.get_tensors().items() if name not in self._frozen_names}

    def load_shared_tensors(self, shared_tensors: Tensors) -> None:
        """Load the entries of `shared_tensors` that the method downloads."""
        tensor_names = [tensor.name for tensor in self.signature if self.method.is_downloaded(tensor)]
        self.load_tensors({name: shared_tensors[name] for name in tensor_names})

    def has_local_tensor(self, matches: TensorFilter) -> bool:
        """Return whether `matches` is true for any tensor that the global model does not overwrite."""
        return any(matches(tensor) and not self.method.is_downloaded(tensor) for tensor in self.signature)

    @property
    def has_local_weights(self) -> bool:
        """Whether the client trains any layer other than BatchNorm for itself."""
        return self.has_local_tensor(lambda tensor: tensor.role == "weight" and not tensor.is_frozen)

    def run_fit_local_hooks(self) -> None:
        self.runner.run_fit_local_hooks(self.dataset, self.hyperparameters.batch_size)
        fit_target_scaler(self.module, self.dataset)
        self.trunk.clear_cache()

    def calibrate_outputs(self, *, is_final: bool = False) -> None:
        """Update the local state that depends on the trained weights. `is_final` is True after personalization."""

    @contextmanager
    def seed_rng(self, round_number: int) -> Iterator[np.random.Generator]:
        """Seed torch and yield a NumPy generator, both from `task.seed`, the client id and `round_number`."""
        rng = np.random.default_rng([self.task.seed, self._client_seed, round_number])
        with self.runner.accelerator.seed_rng(int(rng.integers(2**63))):
            yield rng

    def evaluate(self, dataset: BatchDataset) -> dict[str, float]:
        return self.evaluate_tail(self.trunk.transform(dataset))

    def evaluate_tail(self, tail_inputs: BatchDataset, *, with_loss: bool = False) -> dict[str, float]:
        metrics = self.task_type.create_metrics(introspection.get_custom_metric(self.module))
        loss = self.loss if with_loss else None
        return evaluate_model(self.trunk.tail_runner, metrics, tail_inputs, max(self.batch_size, 2), loss)

    def create_training_metrics(self) -> MetricAccumulator:
        return self.task_type.create_metrics(introspection.get_custom_metric(self.module), skip_expensive=True)

    def get_unfrozen_batch_norms(self) -> list[_BatchNorm]:
        layers = introspection.find_tracking_batch_norms(self.module).values()
        return [layer for layer in layers if layer not in self.frozen_layers]

    def _freeze_layers(self) -> list[nn.Module]:
        """Disable the gradients of frozen tensors. Return the layers that the task or the model freezes."""
        frozen_tensors = {self.state_dict[name].requires_grad_(False) for name in self._frozen_names}
        layers = introspection.find_tracking_batch_norms(self.module).values()
        frozen_by_task = [layer for layer in layers if layer.running_mean in frozen_tensors]
        return [*frozen_by_task, *introspection.find_frozen_layers(self.module)]

    def _select_augmentations(self) -> tuple[str, ...]:
        augmentation_names = self.hyperparameters.augment + (
            self.hyperparameters.missing_class_augment if self.lacks_classes else ()
        )
        has_signal_axes = len(self.task.data.input_shape) > 1
        if (
            augmentation_names
            and self.hyperparameters.screens_augmentations
            and has_signal_axes
            and self.class_counts.any()
        ):
            with self.seed_rng(0) as rng:
                return select_safe_augmentations(self.runner, self.dataset, augmentation_names, rng)
        return augmentation_names

    def _validate_dataset(self, min_batch_size: int) -> None:
        sample_count = len(self.dataset)
        if not sample_count:
            raise DataError("this device has no training samples: check its data")
        if min(sample_count, self.hyperparameters.batch_size) < min_batch_size:
            cause = "this device has only one: add data" if sample_count == 1 else "train.batch_size is 1: increase it"
            raise DataError(
                f"BatchNorm needs two samples per batch, and {cause}, or use fedwon, which supports batch size 1"
            )
        if not self.dataset.is_labeled and self.has_local_weights:
            raise DataError(
                f"method {self.task.method.name} trains some layers locally, "
                "but this device's data has no labels: provide labeled data"
            )

    def _select_batch_size(self, min_batch_size: int) -> int:
        copy_count = 0
        if self.dataset.is_labeled:
            copy_count = count_parameter_copies(self.hyperparameters) + bool(self.method.proximal_mu)
        parameter_bytes = sum(parameter.nbytes for parameter in self.module.parameters() if parameter.requires_grad)
        # The client also holds the global model and the codec's residual.
        shared_bytes = 2 * sum(tensor.nbytes for tensor in self.signature if self.method.is_shared(tensor))
        return select_batch_size(
            max(min_batch_size, min(self.hyperparameters.batch_size, len(self.dataset))),
            min_batch_size,
            fixed_bytes=copy_count * parameter_bytes + shared_bytes,
            bytes_per_sample=self.trunk.measure_activation_bytes(self.dataset),
            available_bytes=self.runner.accelerator.get_available_bytes(self.governor.get_available_bytes()),
        )

    def _find_local_bias_name(self) -> str | None:
        """Return the name of the shared head's bias if local BatchNorm state already makes the final model local."""
        bias_shape = (self.task.data.output_size,)
        biases = [tensor for tensor in self.signature if tensor.in_head and tensor.shape == bias_shape]
        biases = [tensor for tensor in biases if self.state_dict[tensor.name].requires_grad]
        has_local_norm = self.has_local_tensor(lambda tensor: tensor.is_norm_state)
        return biases[0].name if has_local_norm and len(biases) == 1 and self.method.is_downloaded(biases[0]) else None

    def _create_loss(self) -> Loss:
        if (custom_loss := introspection.get_custom_loss(self.module)) is not None:
            return Loss(custom_loss)
        return self.task_type.create_loss(
            label_smoothing=self.hyperparameters.label_smoothing,
            balance=self.hyperparameters.balance,
            get_class_counts=(lambda: self.class_counts) if self.dataset.is_labeled else None,
            corrects_bias=self.local_bias_name is not None,
        )
