"""Adapts a pretrained model to one client, with changes that are chosen on held-out samples."""

import logging

import numpy as np

from edge_client.data.datasets import BatchDataset, select_subset
from edge_client.data.validation import select_validation_indices
from edge_client.training import schedule
from edge_client.training.head_fitting import blend_local_head
from edge_client.training.local_model import LocalModel
from edge_client.training.local_training import QUICK_CALIBRATION_SAMPLE_COUNT, calibrate_statistics, train_tensors

logger = logging.getLogger(__name__)

_LOCAL_STATISTICS_FRACTIONS = (0.25, 1.0)
_LATE_JOINER_VALIDATION_FRACTION = 0.25
_FIT_EPOCH_COUNT = 3
_MAX_FIT_STEP_COUNT = 200
_FIT_LR_SCALE = 0.3


def adapt_pretrained_model(model: LocalModel, rng: np.random.Generator, *, is_late_joiner: bool) -> None:
    """Try local BatchNorm statistics, a short local fit, and a blend with a head that is solved from local samples.

    Without validation samples only the blend applies, because it is cross-validated on the training samples. Does
    nothing if the client lacks a class, because no validation could detect the damage to that class.
    """
    if model.lacks_classes:
        return
    train, validation = model.tail_inputs, model.validation_tail_inputs
    if validation is None and is_late_joiner:  # the shared weights were trained on none of its samples
        indices = select_validation_indices(model.task.data, model.dataset, _LATE_JOINER_VALIDATION_FRACTION)
        train, validation = (select_subset(train, split_indices) for split_indices in indices)
    selector = _ModelSelector(model, validation) if validation else None
    if selector:
        _select_statistics(model, train, selector, rng)
        step_count = min(_FIT_EPOCH_COUNT * schedule.get_batch_count(len(train), model.batch_size), _MAX_FIT_STEP_COUNT)
        train_tensors(model, lambda tensor: True, step_count, 1.0 if is_late_joiner else _FIT_LR_SCALE, rng, train)
        selector.keep_if_better("a local fit")
    if model.ridge_head:
        blend_local_head(model, train, rng)
        if selector:  # the blend lowers the model's confidence, which raises the loss even if the predictions improve
            selector.keep_unless_metric_is_worse()


def _select_statistics(
    model: LocalModel, train: BatchDataset, selector: "_ModelSelector", rng: np.random.Generator
) -> None:
    names = [tensor.name for tensor in model.signature if tensor.is_statistic and not tensor.is_frozen]
    if not names or model.method.config.recalibrate is not None:
        return
    pretrained = {name: selector.tensors[name] for name in names}
    calibrate_statistics(model, QUICK_CALIBRATION_SAMPLE_COUNT, rng, train)
    local_tensors = model.copy_unfrozen_tensors()
    for fraction in _LOCAL_STATISTICS_FRACTIONS:
        model.load_tensors(pretrained)
        model.blend_tensors({name: local_tensors[name] for name in names}, fraction)
        selector.keep_if_better(f"BatchNorm statistics that are {fraction:.0%} local")


class _ModelSelector:
    """Holds the best `tensors` so far of `model`, as measured on the tail inputs `validation`."""

    def __init__(self, model: LocalModel, validation: BatchDataset) -> None:
        self._model = model
        self._validation = validation
        self._errors = self._measure_errors()
        self.tensors = model.copy_unfrozen_tensors()

    def keep_if_better(self, description: str) -> None:
        """Keep the model's tensors if they improve both the loss and the primary metric, or else revert them."""
        errors = self._measure_errors()
        if (errors < self._errors).all():
            logger.info("the validation samples favor %s", description)
            self._errors, self.tensors = errors, self._model.copy_unfrozen_tensors()
        else:
            self._model.load_tensors(self.tensors)

    def keep_unless_metric_is_worse(self) -> None:
        """Revert the model's tensors if they worsen the primary metric. This must be the last candidate."""
        if self._measure_errors()[1] > self._errors[1]:
            self._model.load_tensors(self.tensors)

    def _measure_errors(self) -> np.ndarray:
        """Return the loss and the primary metric, with the sign for which lower is better."""
        task_type, metrics = self._model.task_type, self._model.evaluate_tail(self._validation, with_loss=True)
        sign = 1 if task_type.primary_metric in task_type.minimized_metrics else -1
        return np.array([metrics.get("loss", np.nan), sign * metrics.get(task_type.primary_metric, np.nan)])
