"""Measures of external covariate shift (Du et al. 2022), computed from the client models after local training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbn.tensors import Signature, Tensors

_EPSILON = 1e-12


@dataclass(frozen=True)
class CovariateShift:
    """Standard deviations across clients, averaged over each layer's channels and keyed by tensor name."""

    running_means: dict[str, float]  # relative to the channel's running standard deviation
    running_stds: dict[str, float]  # relative to the mean across clients
    weight_norms: dict[str, float]  # of each filter's L2 norm, relative to the mean across clients


def measure_covariate_shift(signature: Signature, models: Sequence[Tensors]) -> CovariateShift:
    """Return how far the BatchNorm statistics and filter norms differ across `models`, one for each client."""
    shift = CovariateShift({}, {}, {})
    for mean_name, variance_name in _find_statistic_names(signature):
        means = np.stack([model[mean_name] for model in models])
        stds = np.sqrt(np.stack([model[variance_name] for model in models]))
        shift.running_means[mean_name] = _compute_relative_std(means, stds)
        shift.running_stds[variance_name] = _compute_relative_std(stds, stds)
    for tensor in signature:
        if tensor.role == "weight" and len(tensor.shape) > 1 and tensor.size:
            filter_matrices = (model[tensor.name].reshape(tensor.shape[0], -1) for model in models)
            norms = np.stack([np.linalg.norm(filters, axis=1) for filters in filter_matrices])
            shift.weight_norms[tensor.name] = _compute_relative_std(norms, norms)
    return shift


def get_first_layer_stds(signature: Signature, model: Tensors) -> list[float]:
    """Return the running standard deviation of each channel of the first BatchNorm layer, or [] if there is none."""
    statistic_names = _find_statistic_names(signature)
    return np.sqrt(model[statistic_names[0][1]]).tolist() if statistic_names else []


def _find_statistic_names(signature: Signature) -> list[tuple[str, str]]:
    """Return the names of the running mean and the running variance of each BatchNorm layer."""
    means = [tensor for tensor in signature if tensor.role == "norm_mean"]
    variances = [tensor for tensor in signature if tensor.role == "norm_variance"]
    pairs = zip(means, variances, strict=False)
    return [(mean.name, variance.name) for mean, variance in pairs if mean.shape == variance.shape]


def _compute_relative_std(values: np.ndarray, scales: np.ndarray) -> float:
    """Return the channel average of std(`values`) / mean(`scales`). Both have shape [clients, channels]."""
    return float((values.std(axis=0) / (scales.mean(axis=0) + _EPSILON)).mean())
