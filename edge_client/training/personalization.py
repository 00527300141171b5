"""Personalization after the last round: fine-tuning, BatchNorm recalibration and bias correction."""

import numpy as np

from edge_client.training import schedule
from edge_client.training.adaptation import adapt_pretrained_model
from edge_client.training.class_coverage import compute_missing_class_bias, validate_class_coverage
from edge_client.training.detection import fit_detector
from edge_client.training.head_fitting import initialize_local_head
from edge_client.training.local_model import LocalModel
from edge_client.training.local_training import QUICK_CALIBRATION_SAMPLE_COUNT, calibrate_statistics, train_tensors
from edge_client.training.regression import finalize_regression

_RNG_ROUND_NUMBER = 0  # training rounds start at 1, so this selects a separate random stream
_CALIBRATION_SAMPLE_COUNT = 4096
_LATE_JOINER_STEP_COUNT = 100
_MAX_LATE_JOINER_FINETUNE_STEPS = 400
_FINETUNE_LR_SCALE = 0.2


def personalize_model(model: LocalModel, *, is_late_joiner: bool) -> None:
    """Turn `model`, with the last global tensors loaded, into the client's final model.

    `is_late_joiner` means that the client trained in no round, so its local tensors have their initial values.
    """
    is_pretrained = model.hyperparameters.freezes_statistics
    has_local_statistics = model.has_local_tensor(lambda tensor: tensor.is_statistic)
    has_initial_statistics = has_local_statistics and not is_pretrained and model.has_initial_statistics
    has_stale_statistics = is_late_joiner and has_local_statistics
    with model.seed_rng(_RNG_ROUND_NUMBER) as rng:
        if model.dataset.is_labeled:
            if is_late_joiner:
                _train_local_tensors(model, rng)
            if is_pretrained and model.has_local_tensor(lambda tensor: tensor.is_norm_state):
                adapt_pretrained_model(model, rng, is_late_joiner=is_late_joiner)
            if model.task_type.has_box_targets:
                fit_detector(model, rng)
            if step_count := _get_finetune_step_count(model, is_late_joiner):
                train_tensors(model, lambda tensor: True, step_count, _FINETUNE_LR_SCALE, rng)
                has_stale_statistics = True
        if model.method.needs_recalibration(model.signature) or (has_stale_statistics and not is_pretrained):
            calibrate_statistics(model, _CALIBRATION_SAMPLE_COUNT, rng)
        if is_late_joiner and has_initial_statistics:
            validate_class_coverage(model, rng)
    _correct_head_bias(model)
    is_personalized = model.has_local_tensor(lambda tensor: tensor.is_norm_state)
    finalize_regression(model.runner, model.dataset, is_personalized=is_personalized)


def approximate_personalization(model: LocalModel) -> None:
    """Apply only the inexpensive steps of `personalize_model`: a short recalibration and the bias correction."""
    if model.method.needs_recalibration(model.signature):
        with model.seed_rng(_RNG_ROUND_NUMBER) as rng:
            calibrate_statistics(model, QUICK_CALIBRATION_SAMPLE_COUNT, rng)
    _correct_head_bias(model)


def _train_local_tensors(model: LocalModel, rng: np.random.Generator) -> None:
    if model.hyperparameters.freezes_statistics and not model.has_local_weights:
        return  # the local BatchNorm state is pretrained
    initialize_local_head(model)
    step_count = _LATE_JOINER_STEP_COUNT
    if not any(map(model.method.is_shared, model.signature)):  # every tensor is untrained, so train for a full run
        step_count = model.task.rounds.count * model.steps_per_round
    train_tensors(model, lambda tensor: not model.method.is_downloaded(tensor), step_count, 1.0, rng)


def _get_finetune_step_count(model: LocalModel, is_late_joiner: bool) -> int:
    """Return the steps of `method.finetune_epochs`, raised to those of `late_joiner_epochs` for a late joiner.

    The shared weights were not trained on a late joiner's domain, and BatchNorm alone cannot compensate for that. The
    increase does not apply if BatchNorm state is global, or if the client lacks a class, which it would then forget.
    """
    batch_count = schedule.get_batch_count(len(model.dataset), model.batch_size)
    requested_step_count = model.task.method.finetune_epochs * batch_count
    if is_late_joiner and model.has_local_tensor(lambda tensor: tensor.is_norm_state) and model.class_counts.all():
        step_count = min(model.hyperparameters.late_joiner_epochs * batch_count, _MAX_LATE_JOINER_FINETUNE_STEPS)
        return max(requested_step_count, step_count)
    return requested_step_count


def _correct_head_bias(model: LocalModel) -> None:
    bias_name, prior_correction = model.local_bias_name, model.loss.bias_correction
    if bias_name is None:
        return
    if prior_correction is not None:
        model.load_tensors({bias_name: model.get_tensors()[bias_name] + prior_correction})
    if model.lacks_classes:
        with model.seed_rng(_RNG_ROUND_NUMBER) as rng:
            model.load_tensors({bias_name: model.get_tensors()[bias_name] + compute_missing_class_bias(model, rng)})
