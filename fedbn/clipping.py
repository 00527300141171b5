"""Aggregation weights and outlier clipping, which prevent one faulty client from dominating a round.

The inputs are a few scalars for each update, which a client can report without revealing the update itself.

A value is an outlier only on two kinds of evidence. It exceeds a fixed ratio of the *reference*: the maximum over the
round's updates, excluding the largest tenth and at least the largest one. And it is implausible in absolute terms,
because in a small fleet the reference is one other client, which may have nothing to learn. An outlier is reduced to
the reference itself, because a value capped at the limit would still dominate the mean.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fedbn.manifest import Manifest
from fedbn.tensors import Signature, Tensors, compute_norm

MAX_SAMPLE_COUNT_RATIO = 200
MAX_NORM_RATIO = 4
MAX_STATISTICS_NORM_RATIO = 10_000  # variances of correct clients differ by the square of their sensors' gain ratio
_MAX_PLAUSIBLE_SAMPLE_COUNT = 1_000_000
_MIN_PLAUSIBLE_NORM = 4.0  # for a model whose weights start near zero


class UpdateStats(NamedTuple):
    sample_count: int
    step_count: int
    parameter_norm: float  # L2 norm of the parameter delta
    statistics_norm: float  # L2 norm of the running statistics delta


class BaseNorms(NamedTuple):
    """The L2 norms of the global tensors to which an update applies."""

    parameters: float
    statistics: float


class AggregationWeights(NamedTuple):
    sample_count: int  # after clipping
    weight: float  # the weights of a round sum to 1
    parameter_scale: float
    statistics_scale: float
    note: str | None  # describes the clipping, if any was applied


def cap_sample_count(manifest: Manifest, sample_count: int, step_count: int) -> int:
    """Return `sample_count`, capped at `rounds.max_samples` and at `step_count * (batch_size + 1)`.

    The second cap is skipped when `step_count` reached `train.max_steps`.
    """
    hyperparameters = manifest.method.hyperparameters
    limits = [sample_count, manifest.task.rounds.max_samples or sample_count]
    if hyperparameters.max_steps is None or step_count < hyperparameters.max_steps:
        # The extra sample allows for a final batch of size 1, which training skips.
        limits.append(step_count * (hyperparameters.batch_size + 1))
    return min(limits)


def compute_base_norms(update_layout: Signature, base_weights: Tensors) -> BaseNorms:
    uploaded = [tensor for tensor in update_layout if tensor.name in base_weights]
    return BaseNorms(
        compute_norm(base_weights[tensor.name] for tensor in uploaded if not tensor.is_statistic),
        compute_norm(base_weights[tensor.name] for tensor in uploaded if tensor.is_statistic),
    )


def compute_aggregation_weights(
    stats_by_client: Mapping[str, UpdateStats], base_norms: BaseNorms, max_reference_norm: float
) -> tuple[dict[str, AggregationWeights], float]:
    """Return the weights by client id, and the updated `max_reference_norm`.

    `max_reference_norm` is the largest reference `parameter_norm` of the run so far. It is the reference of a round
    that has a single update.
    """
    all_stats = stats_by_client.values()
    reference_sample_count = _compute_trimmed_max((stats.sample_count for stats in all_stats), math.inf)
    reference_step_count = _compute_trimmed_max((stats.step_count for stats in all_stats), math.inf)
    reference_norm = _compute_trimmed_max((stats.parameter_norm for stats in all_stats), max_reference_norm or math.inf)
    reference_statistics_norm = _compute_trimmed_max((stats.statistics_norm for stats in all_stats), math.inf)
    max_sample_count = max(MAX_SAMPLE_COUNT_RATIO * reference_sample_count, _MAX_PLAUSIBLE_SAMPLE_COUNT)
    effective_sample_counts = {
        client_id: int(reference_sample_count) if stats.sample_count > max_sample_count else stats.sample_count
        for client_id, stats in stats_by_client.items()
    }
    total_sample_count = sum(effective_sample_counts.values())
    weights_by_client = {}
    for client_id, stats in stats_by_client.items():
        sample_count = effective_sample_counts[client_id]
        notes = []
        if sample_count != stats.sample_count:
            notes.append(f"its sample count {stats.sample_count:,} is an outlier and was reduced to {sample_count:,}")
        # More steps produce a larger delta, but only additional samples justify additional steps.
        step_ratio = max(min(stats.step_count / reference_step_count, sample_count / reference_sample_count), 1)
        max_norm = max(MAX_NORM_RATIO * reference_norm * step_ratio, base_norms.parameters, _MIN_PLAUSIBLE_NORM)
        max_statistics_norm = max(
            MAX_STATISTICS_NORM_RATIO * reference_statistics_norm, base_norms.statistics, _MIN_PLAUSIBLE_NORM
        )
        parameter_scale = statistics_scale = 1.0
        if stats.parameter_norm > max_norm:
            parameter_scale = reference_norm / stats.parameter_norm
            notes.append(_describe_scaling("update", stats.parameter_norm, reference_norm))
        if stats.statistics_norm > max_statistics_norm:
            statistics_scale = reference_statistics_norm / stats.statistics_norm
            notes.append(_describe_scaling("statistics delta", stats.statistics_norm, reference_statistics_norm))
        weights_by_client[client_id] = AggregationWeights(
            sample_count, sample_count / total_sample_count, parameter_scale, statistics_scale, "; ".join(notes) or None
        )
    return weights_by_client, max(max_reference_norm, reference_norm if len(stats_by_client) > 1 else 0)


def _describe_scaling(subject: str, norm: float, reference_norm: float) -> str:
    return f"its {subject} had the norm {norm:.3g} and was scaled down to the reference norm {reference_norm:.3g}"


def _compute_trimmed_max(values: Iterable[float], default: float) -> float:
    """Return the maximum of `values` without the largest tenth (at least one), or `default` for a single value."""
    descending = sorted(values, reverse=True)
    return descending[max(len(descending) // 10, 1)] if len(descending) > 1 else default
