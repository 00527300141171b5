"""The weighted mean of a round's updates, and the reductions that replace it."""

from collections.abc import Mapping

import numpy as np

from coordinator.aggregation.base import Aggregator
from fedbn.clipping import AggregationWeights
from fedbn.tensors import Tensors


def accumulate_mean_delta(
    updates: Aggregator, weights_by_client: Mapping[str, AggregationWeights], accumulators: Tensors
) -> None:
    """Add the weighted mean of `updates` to `accumulators`, which has one array for each shared tensor.

    If the method sets `reduces_statistics`, its `reduce_statistics` replaces the mean for the running statistics.
    Otherwise extra tensors mark a closed-form round, in which `solve_head` converts their mean into the new head.
    """
    method, base_weights = updates.manifest.method, updates.base_weights
    extra_layout = [tensor for tensor in updates.layout if tensor.name not in base_weights]
    mean_extras = {
        tensor.name: np.zeros(tensor.shape, np.float32) for tensor in extra_layout if not method.reduces_statistics
    }
    client_tensors = updates.accumulate_updates(weights_by_client, accumulators | mean_extras)
    if mean_extras:  # without updates the head becomes zero, and each client then solves it from its own samples
        for name, solution in method.solve_head(updates.manifest.signature, mean_extras).items():
            accumulators[name] = np.asarray(solution - base_weights[name], np.float32)
    statistics = [tensor for tensor in updates.manifest.shared_layout if tensor.is_statistic]
    if method.reduces_statistics and client_tensors:
        base_statistics = {tensor.name: base_weights[tensor.name] for tensor in statistics}
        for name, reduced in (method.reduce_statistics(base_statistics, client_tensors) or {}).items():
            accumulators[name] = np.asarray(reduced - base_statistics[name], np.float32)
    for tensor in statistics:
        if tensor.role == "norm_variance":  # rounding error could otherwise make a variance negative
            np.maximum(accumulators[tensor.name], -base_weights[tensor.name], out=accumulators[tensor.name])
