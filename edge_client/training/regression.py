"""The steps that are specific to built-in regression models: fitting the target scaler, and refitting the head."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from edge_client.data.datasets import BatchDataset
from edge_client.training.model_runner import ModelRunner
from fedbn.models.architectures.mlp import SkipSequential
from fedbn.models.introspection import find_head
from fedbn.models.target_scaler import LocalTargetScaler
from fedbn.outliers import find_extreme_values

_MAX_SAMPLE_COUNT = 4096
_MIN_REFIT_SAMPLE_COUNT = 16
_MAX_REFIT_FEATURE_COUNT = 512  # time is cubic in the feature count
_RIDGE_PENALTIES = (1e6, 1e1, 1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)  # relative to the mean squared singular value
_UNPENALIZED_GAIN = 1e3  # scaling a direction by this factor divides its penalty by the square
_MIN_SAMPLES_PER_UNPENALIZED_WEIGHT = 4
_MAX_UNPENALIZED_ERROR_RATIO = 0.9  # the error is optimistic, because the head was trained on the same samples
_BATCH_SIZE = 8


class _RidgeFit(NamedTuple):
    weights: np.ndarray
    intercept: float
    leave_one_out_error: float


def fit_target_scaler(model: nn.Module, dataset: BatchDataset) -> None:
    if (scaler := _find_scaler(model)) and dataset.is_labeled:
        target_batches = [np.asarray(dataset.get_batch(indices)[1]) for indices in _sample_batches(dataset)]
        scaler.fit_targets(np.concatenate(target_batches))


def write_target_statistics(model: nn.Module) -> None:
    """Add the client's target statistics to the shared tensors of `model`. Call this once in each round."""
    if scaler := _find_scaler(model):
        scaler.write_fleet_statistics()


@torch.no_grad()
def finalize_regression(runner: ModelRunner, dataset: BatchDataset, *, is_personalized: bool) -> None:
    """Without labels, adopt the fleet's target scale. Otherwise refit the head, if the model `is_personalized`.

    Training normalizes with the noisy statistics of each batch, which leaves an error that a fit to the final features
    removes.
    """
    scaler, head = _find_scaler(runner.model), find_head(runner.model)
    if scaler is None:
        return
    if not dataset.is_labeled:
        scaler.adopt_fleet_statistics()
    elif is_personalized and isinstance(head, nn.Linear) and head.in_features <= _MAX_REFIT_FEATURE_COUNT:
        batches = runner.capture_layer_inputs(head, dataset, _sample_batches(dataset))
        features, targets = (torch.cat(column) for column in zip(*batches, strict=True))
        skip_size = sum(module.skip_size for module in runner.model.modules() if isinstance(module, SkipSequential))
        _refit_head(head, features, (targets - scaler.center) / scaler.scale, skip_size)


def _refit_head(head: nn.Linear, features: torch.Tensor, targets: torch.Tensor, skip_size: int) -> None:
    """Add to each output of `head` a ridge regression of its residuals, omitting the extreme ones.

    The output's scale and the last `skip_size` features are not penalized if that clearly lowers the leave-one-out
    error.
    """
    feature_array, identity = features.double().numpy(force=True), np.eye(head.in_features)
    for index, residuals in enumerate((targets - head(features)).double().numpy(force=True).T):
        is_inlier = np.isfinite(residuals) & ~find_extreme_values(residuals)
        if is_inlier.sum() < _MIN_REFIT_SAMPLE_COUNT:
            continue
        samples = feature_array[is_inlier], residuals[is_inlier]
        fit = _solve_ridge(*samples, identity)
        if is_inlier.sum() >= _MIN_SAMPLES_PER_UNPENALIZED_WEIGHT * (skip_size + 1):
            directions = np.c_[head.weight[index].numpy(force=True), identity[:, head.in_features - skip_size :]]
            linear_fit = _solve_ridge(*samples, np.c_[identity, _UNPENALIZED_GAIN * directions])
            if linear_fit.leave_one_out_error < _MAX_UNPENALIZED_ERROR_RATIO * fit.leave_one_out_error:
                fit = linear_fit
        head.weight[index] += torch.from_numpy(fit.weights).to(head.weight)
        head.bias[index] += fit.intercept


def _solve_ridge(features: np.ndarray, targets: np.ndarray, basis: np.ndarray) -> _RidgeFit:
    """Fit the coefficients of the columns of `basis`, with the best of `_RIDGE_PENALTIES` by leave-one-out error."""
    feature_means, centered_targets = features.mean(0), targets - targets.mean()
    u, singular_values, v_transposed = np.linalg.svd((features - feature_means) @ basis, full_matrices=False)
    projections, eigenvalues = u.T @ centered_targets, singular_values**2

    def compute_leave_one_out_error(penalty: float) -> float:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        leverages = 1 / len(targets) + u**2 @ shrinkage
        return float(np.square((centered_targets - u @ (shrinkage * projections)) / (1 - leverages)).mean())

    mean_eigenvalue = np.square(features - feature_means).sum() / min(features.shape)
    penalty = min(np.multiply(_RIDGE_PENALTIES, mean_eigenvalue or 1), key=compute_leave_one_out_error)
    weights = basis @ v_transposed.T @ (singular_values / (eigenvalues + penalty) * projections)
    return _RidgeFit(weights, float(targets.mean() - feature_means @ weights), compute_leave_one_out_error(penalty))


def _find_scaler(model: nn.Module) -> LocalTargetScaler | None:
    return next((module for module in model.modules() if isinstance(module, LocalTargetScaler)), None)


def _sample_batches(dataset: BatchDataset) -> list[np.ndarray]:
    indices = np.sort(np.random.default_rng(0).permutation(len(dataset))[:_MAX_SAMPLE_COUNT])
    return np.split(indices, range(_BATCH_SIZE, len(indices), _BATCH_SIZE))
