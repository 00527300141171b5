"""Closed-form fits of a pretrained classifier's head to a client's samples."""

from collections.abc import Iterable, Iterator

import numpy as np

from edge_client.data.datasets import BatchDataset
from edge_client.training import schedule
from edge_client.training.local_model import LocalModel
from fedbn.methods.ridge_head import cross_validate_ridge
from fedbn.models import introspection
from fedbn.tensors import Tensors

_MAX_BLEND_SAMPLE_COUNT = 1024  # the time of cross-validation is cubic in this
_MAX_LOCAL_HEAD_FRACTION = 0.4  # more helps a site with its own domain little, and harms sites that are alike


def compute_head_moments(model: LocalModel, batch_indices: Iterable[np.ndarray]) -> Tensors:
    """Return the closed-form head's moments over the training samples in `batch_indices`."""
    assert model.ridge_head is not None
    return model.ridge_head.compute_moments(_iter_head_inputs(model, model.tail_inputs, batch_indices))


def initialize_local_head(model: LocalModel) -> None:
    """Solve for the head from this client's samples, if it has a closed form and is still untrained.

    A shared head is untrained only if the closed-form round ended without a sum.
    """
    head = model.ridge_head
    if head and not model.state_dict[head.weight.name].any():
        batch_indices = schedule.make_sequential_batches(len(model.dataset), model.batch_size)
        model.load_tensors(head.solve(compute_head_moments(model, batch_indices)))


def blend_local_head(model: LocalModel, tail_inputs: BatchDataset, rng: np.random.Generator) -> None:
    """Move the head toward the ridge solution for `tail_inputs` alone, by a fraction of its cross-validated accuracy.

    Does nothing unless the samples include every class.
    """
    assert model.ridge_head is not None
    batch_indices = schedule.sample_batches(len(tail_inputs), model.batch_size, _MAX_BLEND_SAMPLE_COUNT, rng)
    batches = list(_iter_head_inputs(model, tail_inputs, batch_indices))
    features, class_indices = map(np.concatenate, zip(*batches, strict=True))
    if len(np.unique(class_indices)) < model.task.data.output_size:
        return
    fraction = _MAX_LOCAL_HEAD_FRACTION * cross_validate_ridge(features, class_indices)
    local_head = model.ridge_head.solve(model.ridge_head.compute_moments(batches))
    model.blend_tensors(local_head, fraction)


def _iter_head_inputs(
    model: LocalModel, tail_inputs: BatchDataset, batch_indices: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the head's inputs and the class indices of each batch."""
    head = introspection.find_head(model.module)
    assert head is not None
    for inputs, targets in model.trunk.tail_runner.capture_layer_inputs(head, tail_inputs, batch_indices):
        # A head that is applied at several positions is fitted to their mean.
        yield inputs.reshape(len(targets), -1, inputs.shape[-1]).mean(1).numpy(force=True), targets.numpy(force=True)
