"""Federated BatchNorm, Guerraoui et al. 2024.

Clients normalize with the global statistics, in training too, and upload the statistics of their own activations. The
coordinator pools them into the running-average update that BatchNorm would compute on the union of the batches.
The paper takes one step per round; pooling over several steps and over unequal batch sizes is an extension.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from fedbn.errors import FedbnError
from fedbn.methods.base import Method
from fedbn.tensors import Signature, TensorInfo, Tensors

if TYPE_CHECKING:
    from torch import nn

_MOMENTUM = 0.1
# Suffixes of tensor names.
_MEAN, _VARIANCE, _COUNT = "running_mean", "running_var", "values_seen"


class FBN(Method):
    needs_batch_norm = True
    supports_transfer_learning = False
    reduces_statistics = True

    def validate_model(self, signature: Signature) -> None:
        super().validate_model(signature)
        statistic_names = {tensor.name for tensor in signature if tensor.is_statistic}
        expected_names = {
            prefix + suffix for prefix in _get_layer_prefixes(statistic_names) for suffix in (_MEAN, _VARIANCE)
        }
        if not statistic_names or statistic_names != expected_names:
            raise FedbnError(
                f"{self.config.name} needs BatchNorm layers with untied running statistics: "
                "set track_running_stats=True and tie none of them, or choose another method"
            )

    def get_extra_tensors(self, signature: Signature, round_number: int) -> list[TensorInfo]:
        statistic_names = {tensor.name for tensor in signature if tensor.is_statistic}
        return [
            TensorInfo(prefix + _COUNT, (1,), "float32", "private") for prefix in _get_layer_prefixes(statistic_names)
        ]

    @contextmanager
    def wrap_training(self, model: nn.Module, round_number: int) -> Iterator[Tensors]:
        from fedbn.methods.moments import record_input_moments
        from fedbn.models.introspection import find_tracking_batch_norms

        layers = find_tracking_batch_norms(model)
        frozen_names = {name for name, layer in layers.items() if not layer.training}
        for layer in layers.values():
            layer.eval()
        extra_tensors: Tensors = {}
        with record_input_moments(layers) as moments_by_layer:
            yield extra_tensors
        for name, moments in moments_by_layer.items():
            if name not in frozen_names:
                moments.write_running_statistics(layers[name])
            extra_tensors[f"{name}.{_COUNT}".lstrip(".")] = np.array(
                [0 if name in frozen_names else moments.value_count], np.float32
            )

    def get_statistics_terms(self, deltas: Tensors, global_statistics: Tensors, sample_count: int) -> Tensors:
        """Return each layer's value count, and first and second moments about the global mean, per sample."""
        terms: Tensors = {}
        for prefix in _get_layer_prefixes(set(deltas)):
            value_count, offset = deltas[prefix + _COUNT] / sample_count, deltas[prefix + _MEAN]
            second_moment = global_statistics[prefix + _VARIANCE] + deltas[prefix + _VARIANCE] + offset**2
            terms |= {
                prefix + _COUNT: value_count,
                prefix + _MEAN: value_count * offset,
                prefix + _VARIANCE: value_count * second_moment,
            }
        return terms

    def pool_statistics_terms(self, mean_terms: Tensors, global_statistics: Tensors, sample_count: int) -> Tensors:
        report: Tensors = {}
        for prefix in _get_layer_prefixes(set(mean_terms)):
            value_count = mean_terms[prefix + _COUNT]
            offset, second_moment = (
                mean_terms[prefix + suffix] / (value_count.item() or 1) for suffix in (_MEAN, _VARIANCE)
            )
            report[prefix + _MEAN] = global_statistics[prefix + _MEAN] + offset
            report[prefix + _VARIANCE] = np.maximum(second_moment - offset**2, 0)
            report[prefix + _COUNT] = value_count * sample_count
        return report

    def reduce_statistics(self, global_statistics: Tensors, reports: list[Tensors]) -> Tensors | None:
        prefixes = _get_layer_prefixes(set(global_statistics))
        reports = [report for report in reports if _is_valid_report(report, prefixes)]
        if not reports:
            return None
        channel_counts = [global_statistics[prefix + _MEAN].size for prefix in prefixes]
        # One row per client and one column per channel, over all layers.
        means = np.stack([_concatenate_layers(report, prefixes, _MEAN) for report in reports])
        variances = np.stack([_concatenate_layers(report, prefixes, _VARIANCE) for report in reports])
        counts = np.stack(
            [np.repeat(_concatenate_layers(report, prefixes, _COUNT), channel_counts) for report in reports]
        )
        mean = self.aggregate_rows(means, counts)
        total_count = np.maximum(counts.sum(axis=0), 2)
        between_client_variance = self.aggregate_rows((means - mean) ** 2, counts)
        variance = (self.aggregate_rows(variances, counts) + between_client_variance) * total_count / (total_count - 1)

        # Apply one running-average step, whatever the clients' step counts. Each layer's input was measured with the
        # old statistics of the preceding layers, so a larger step in all layers at once would overshoot.
        momentum = np.where(counts.any(axis=0), _MOMENTUM, 0)
        offsets = np.cumsum(channel_counts)[:-1]
        next_statistics: Tensors = {}
        for suffix, measured in ((_MEAN, mean), (_VARIANCE, variance)):
            updated = (1 - momentum) * _concatenate_layers(global_statistics, prefixes, suffix) + momentum * measured
            updated = updated.clip(max=np.finfo(np.float32).max).astype(np.float32)
            next_statistics |= zip([prefix + suffix for prefix in prefixes], np.split(updated, offsets), strict=True)
        return next_statistics

    def aggregate_rows(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the mean of `rows`, one per client, weighted by `counts`."""
        return (rows * counts).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)


def _get_layer_prefixes(tensor_names: set[str]) -> list[str]:
    return sorted(name.removesuffix(_MEAN) for name in tensor_names if name.endswith(_MEAN))


def _concatenate_layers(tensors: Tensors, prefixes: list[str], suffix: str) -> np.ndarray:
    return np.concatenate([tensors[prefix + suffix] for prefix in prefixes]).astype(np.float64)


def _is_valid_report(report: Tensors, prefixes: list[str]) -> bool:
    mean, variance, value_count = (
        _concatenate_layers(report, prefixes, suffix) for suffix in (_MEAN, _VARIANCE, _COUNT)
    )
    return bool(
        np.isfinite(np.concatenate([mean, variance, value_count])).all() and min(variance.min(), value_count.min()) >= 0
    )
