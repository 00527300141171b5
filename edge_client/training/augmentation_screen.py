"""Finds the augmentations that would make a client's classes indistinguishable.

An augmentation must preserve the class. Brightness jitter does not if the classes differ in brightness, and
translation does not if they differ in position. Either then moves samples of one class onto samples of another, which
lowers the accuracy of a nearest-neighbor classifier whose references are augmented.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edge_client.data.datasets import BatchDataset
from edge_client.training.model_runner import ModelRunner
from edge_client.training.schedule import make_sequential_batches

logger = logging.getLogger(__name__)

_MAX_SAMPLE_COUNT = 200
_READ_BATCH_SIZE = 8
_VIEW_COUNT = 16
_MAX_IMAGE_SIDE = 32
_MAX_STEP_COUNT = 1024
_BAND_COUNT = 64
_NEIGHBORS_PER_VIEW = 0.5  # several in all, because similar queries would share a single nearest one
_MAX_TOTAL_LOSS, _MAX_CLASS_LOSS = 0.15, 0.4
_MIN_Z_SCORE = 3


def select_safe_augmentations(
    runner: ModelRunner, dataset: BatchDataset, names: Sequence[str], rng: np.random.Generator
) -> tuple[str, ...]:
    """Return the entries of `names` that keep the classes of `dataset` apart. Its inputs are images or series."""
    indices = rng.permutation(len(dataset))[:_MAX_SAMPLE_COUNT]
    batches = (
        runner.load_batch(dataset, indices[part]) for part in make_sequential_batches(len(indices), _READ_BATCH_SIZE)
    )
    thumbnails, labels = map(torch.cat, zip(*((_downsample(x).cpu(), y.cpu()) for x, y in batches), strict=True))
    groups = [labels == label for label in labels.unique()]
    if len(groups) == 1:
        logger.info("augmentation is disabled, because one class cannot show whether it preserves the class")
        return ()
    # Windows of a vibration differ in phase, so only their spectra are comparable.
    descriptors: list[Callable[[Tensor], Tensor]] = (
        [_halve_resolution] if thumbnails.dim() == 4 else [torch.clone, _compute_log_spectrum]
    )

    def classify(views: list[Tensor]) -> Tensor:
        return torch.stack(
            [
                _classify_by_nearest_neighbor(describe(thumbnails), map(describe, views), labels)
                for describe in descriptors
            ]
        )

    limits = [(slice(None), _MAX_TOTAL_LOSS), *((group, _MAX_CLASS_LOSS) for group in groups)]
    was_correct = classify([thumbnails])
    safe_names = []
    for name in names:
        views = [runner.modality.augment_batch(thumbnails, [name]) for _ in range(_VIEW_COUNT)]
        all_changes = classify(views) - was_correct
        if any(_exceeds_loss(changes[group], limit) for changes in all_changes for group, limit in limits):
            logger.info("the augmentation %r is disabled, because it makes this device's classes look alike", name)
        else:
            safe_names.append(name)
    return tuple(safe_names)


def _downsample(inputs: Tensor) -> Tensor:
    max_side = _MAX_IMAGE_SIDE if inputs.dim() == 4 else _MAX_STEP_COUNT
    return functional.interpolate(inputs.nan_to_num(), [min(side, max_side) for side in inputs.shape[2:]], mode="area")


def _halve_resolution(images: Tensor) -> Tensor:
    """Hides the blur of interpolation, which would otherwise make the least shifted view the nearest."""
    return functional.avg_pool2d(images, 2, ceil_mode=True)


def _compute_log_spectrum(windows: Tensor) -> Tensor:
    power = torch.fft.rfft(windows - windows.mean(2, keepdim=True)).abs().square()
    return functional.adaptive_avg_pool1d(power, _BAND_COUNT).clamp(min=1e-20).log()


def _classify_by_nearest_neighbor(queries: Tensor, views: Iterable[Tensor], labels: Tensor) -> Tensor:
    """Return the fraction of each query's nearest neighbors, among the views of other samples, that have its label."""
    channel_scales, center = torch.std_mean(queries, (0, *range(2, queries.dim())), keepdim=True)
    query_rows, *view_rows = (((x - center) / channel_scales.clamp(min=1e-12)).flatten(1) for x in (queries, *views))
    distances = torch.cat([torch.cdist(query_rows, rows).fill_diagonal_(math.inf) for rows in view_rows], 1)
    neighbors = distances.topk(math.ceil(len(view_rows) * _NEIGHBORS_PER_VIEW), largest=False).indices
    return (labels[neighbors % len(labels)] == labels[:, None]).float().mean(1)


def _exceeds_loss(changes: Tensor, limit: float) -> bool:
    """Return whether `changes`, one per sample from -1 to 1, are significantly negative with a mean below `-limit`."""
    return -changes.sum().item() > max(limit * len(changes), _MIN_Z_SCORE * changes.norm().item())
