"""Handles a client whose data has only some of the task's classes."""

import math

import numpy as np
import torch

from edge_client.training import schedule
from edge_client.training.local_model import LocalModel
from edge_client.training.model_runner import TensorBatch
from fedbn.errors import DataError
from fedbn.formatting import format_truncated_list

_SUFFICIENT_CLASS_COUNT = 10  # the statistics of this many classes approximate those of any larger number
_MAX_PREDICTED_SAMPLE_COUNT = 1024
_MIN_CONFIDENCE = 0.8
_MIN_RELATIVE_FREQUENCY = 0.4  # of a class's frequency in balanced data
_MAX_LISTED_CLASSES = 10
_SINGLE_CLASS_RECALL = 0.99
_MAX_RECLASSIFIED_FRACTION = 0.05  # of the client's training samples


def validate_class_coverage(model: LocalModel, rng: np.random.Generator) -> None:
    """Raise `DataError` unless the data that `model` was calibrated on has at least half of the classes.

    The statistics of a few classes normalize away what distinguishes them, which makes the model wrong for all classes.
    The classes of unlabeled data are estimated from the model's confident predictions.
    """
    if not model.task_type.has_class_labels:
        return
    class_names = model.task_type.output_names
    required_count = min(max(2, math.ceil(len(class_names) / 2)), _SUFFICIENT_CLASS_COUNT)
    if model.dataset.is_labeled:
        is_present, min_count = model.class_counts > 0, required_count
    else:  # the estimate misses difficult classes, so only a clear shortfall is refused
        is_present, min_count = _estimate_present_classes(model, rng), math.ceil(required_count / 2)
    if is_present.sum() < min_count:
        missing_names = [name for name, present in zip(class_names, is_present, strict=True) if not present]
        raise DataError(
            f"this device's data {'has' if model.dataset.is_labeled else 'appears to have'} {is_present.sum()} of "
            f"{len(class_names)} classes, and calibrating a model that it did not train needs {required_count}: add "
            f"samples of {format_truncated_list(missing_names, _MAX_LISTED_CLASSES)}, "
            "or use the exported file of a similar device"
        )


def compute_missing_class_bias(model: LocalModel, rng: np.random.Generator) -> np.ndarray:
    """Return the change to the head's bias for a client that lacks classes.

    The shared weights have seen those classes only in other domains, so their logits are too low in this one. They are
    raised by a fraction of the margin by which the client's own samples exceed them, because the logit scale varies.
    """
    logits, class_indices = (tensor.numpy() for tensor in _compute_logits(model, rng))
    is_missing = model.class_counts == 0
    margins = logits[np.arange(len(logits)), class_indices] - logits[:, is_missing].max(1)
    if model.estimates_local_statistics and np.count_nonzero(~is_missing) == 1:
        # Statistics of one class center that class on the decision boundary. Moving the boundary just past its samples
        # keeps the other classes recognizable, whereas training on the one class would suppress them.
        return (~is_missing * max(0, np.quantile(-margins, _SINGLE_CLASS_RECALL))).astype(np.float32)
    if model.loss.bias_correction is None or np.median(margins) <= 0:  # None with a custom loss, or `balance = 0`
        return np.zeros(len(is_missing), np.float32)
    fraction = model.hyperparameters.missing_class_margin_fraction
    bias = min(fraction * np.median(margins), np.quantile(margins[margins > 0], _MAX_RECLASSIFIED_FRACTION))
    return (is_missing * bias).astype(np.float32)


def _compute_logits(model: LocalModel, rng: np.random.Generator) -> TensorBatch:
    """Return the logits and the targets of random training samples, on the CPU."""
    batch_indices = schedule.sample_batches(len(model.dataset), model.batch_size, _MAX_PREDICTED_SAMPLE_COUNT, rng)
    model.module.eval()
    logits, targets = zip(*model.trunk.tail_runner.run_batches(model.tail_inputs, batch_indices), strict=True)
    return torch.cat(logits).cpu(), torch.cat(targets).cpu()


def _estimate_present_classes(model: LocalModel, rng: np.random.Generator) -> np.ndarray:
    probabilities = _compute_logits(model, rng)[0].softmax(1).numpy()
    frequencies = (probabilities > _MIN_CONFIDENCE).mean(0)
    return frequencies >= _MIN_RELATIVE_FREQUENCY / len(frequencies)
