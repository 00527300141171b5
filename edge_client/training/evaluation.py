"""Passes over a dataset without gradients: metrics and BatchNorm calibration."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from edge_client.data.datasets import BatchDataset
from edge_client.training.model_runner import ModelRunner
from edge_client.training.schedule import make_sequential_batches
from fedbn.task_types.base import Loss, MetricAccumulator


def evaluate_model(
    runner: ModelRunner, metrics: MetricAccumulator, dataset: BatchDataset, batch_size: int, loss: Loss | None
) -> dict[str, float]:
    """Return `metrics` on `dataset`, and the mean of `loss` if given. Uses float32, as the exported model does."""
    runner.model.eval()
    mean_loss = 0.0
    for outputs, targets in runner.run_batches(dataset, make_sequential_batches(len(dataset), batch_size)):
        metrics.update(outputs, targets)
        if loss is not None:
            mean_loss += loss.compute(outputs, targets).item() * len(targets) / len(dataset)
    return metrics.compute() | ({"loss": mean_loss} if loss is not None and math.isfinite(mean_loss) else {})


def calibrate_batch_norms(
    runner: ModelRunner,
    layers: Iterable[_BatchNorm],
    dataset: BatchDataset,
    batch_indices: Iterable[np.ndarray],
    augmentations: Sequence[str],
) -> None:
    """Replace the running statistics of `layers` with their mean over `batch_indices`, without dropout."""
    original_momenta = {layer: layer.momentum for layer in layers}
    if not original_momenta:
        return
    runner.model.eval()
    for layer in original_momenta:
        layer.reset_running_stats()
        layer.momentum, layer.training = None, True
    try:
        for _ in runner.run_batches(dataset, batch_indices, augmentations):
            pass
    finally:
        for layer, momentum in original_momenta.items():
            layer.momentum, layer.training = momentum, False
