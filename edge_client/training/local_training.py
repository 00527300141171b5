"""Gradient steps and BatchNorm calibration on a client's own samples, for a round and for personalization."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import nn

from edge_client.data.datasets import BatchDataset
from edge_client.training import schedule
from edge_client.training.evaluation import calibrate_batch_norms
from edge_client.training.local_model import LocalModel, TensorFilter
from edge_client.training.loop import TrainingLoop, freeze_other_parameters
from edge_client.training.model_runner import TensorBatch
from fedbn.models import introspection

QUICK_CALIBRATION_SAMPLE_COUNT = 128


def iter_batches(
    model: LocalModel, rng: np.random.Generator, tail_inputs: BatchDataset | None = None
) -> Iterator[TensorBatch]:
    """Yield shuffled and augmented batches of `tail_inputs`, by default the training ones, indefinitely."""
    tail_inputs = tail_inputs or model.tail_inputs
    batch_indices = schedule.repeat_shuffled_batches(len(tail_inputs), model.batch_size, rng)
    if model.lacks_classes and model.estimates_local_statistics:
        # The final statistics will describe only some classes, so the model must learn to tolerate that.
        batch_indices = schedule.repeat_skewed_batches(model.class_indices, model.batch_size, rng)
    for indices in batch_indices:
        yield model.trunk.load_augmented_batch(tail_inputs, indices, model.augmentations, rng)


@contextmanager
def open_training_loop(
    model: LocalModel, is_trainable: TensorFilter, *, lr_scale: float = 1.0, uses_proximal_term: bool = False
) -> Iterator[TrainingLoop]:
    """Yield a loop that trains the tensors that `is_trainable` selects, with all other tensors frozen."""
    # A local scale and shift would learn to suppress the classes that the client lacks.
    trainable = {
        parameter: tensor
        for tensor in model.signature
        if isinstance(parameter := model.state_dict[tensor.name], nn.Parameter)
        and parameter.requires_grad
        and is_trainable(tensor)
        and not (tensor.role == "norm_affine" and model.lacks_classes and not model.method.is_downloaded(tensor))
    }
    lr_scales = {
        parameter: lr_scale * model.hyperparameters.get_lr_scale(tensor) for parameter, tensor in trainable.items()
    }
    proximal_parameters = [
        parameter
        for parameter, tensor in trainable.items()
        if uses_proximal_term and model.method.is_downloaded(tensor)
    ]
    updates_statistics = all(is_trainable(tensor) for tensor in model.signature if tensor.is_statistic)
    frozen_layers = model.frozen_layers
    if model.hyperparameters.freezes_statistics or not updates_statistics:
        frozen_layers = [*frozen_layers, *introspection.find_batch_norms(model.module).values()]
    with freeze_other_parameters(model.module, trainable, frozen_layers):
        yield TrainingLoop(
            model.trunk.tail_runner, model.loss, model.method, model.hyperparameters, lr_scales, proximal_parameters
        )


def train_tensors(
    model: LocalModel,
    is_trainable: TensorFilter,
    step_count: int,
    lr_scale: float,
    rng: np.random.Generator,
    tail_inputs: BatchDataset | None = None,
) -> None:
    """Train the tensors that `is_trainable` selects through a whole schedule of `step_count` steps."""
    progress_values = np.arange(step_count) / step_count
    with open_training_loop(model, is_trainable, lr_scale=lr_scale) as loop:
        batches = iter_batches(model, rng, tail_inputs)
        for _ in loop.run_steps(batches, progress_values, model.create_training_metrics()):
            model.governor.pause_if_hot()


def calibrate_statistics(
    model: LocalModel, max_sample_count: int, rng: np.random.Generator, tail_inputs: BatchDataset | None = None
) -> None:
    """Recompute the unfrozen BatchNorm statistics from about `max_sample_count` random training samples."""
    tail_inputs = tail_inputs or model.tail_inputs
    batch_indices = schedule.sample_batches(len(tail_inputs), max(model.batch_size, 2), max_sample_count, rng)
    # Augment, because the weights were trained on the variance of augmented inputs.
    augmentation_names = (
        [] if model.trunk.is_present else model.runner.modality.exclude_style_augmentations(model.augmentations)
    )
    layers = model.get_unfrozen_batch_norms()
    calibrate_batch_norms(model.trunk.tail_runner, layers, tail_inputs, batch_indices, augmentation_names)
