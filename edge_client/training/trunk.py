"""Splits a model into a frozen trunk and a trainable tail, and presents the trunk's outputs as a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edge_client.data.datasets import Batch, BatchDataset
from edge_client.data.feature_cache import FeatureCache
from edge_client.training.model_runner import ModelRunner, TensorBatch
from fedbn.models.introspection import flatten_sequential


class Trunk:
    """The frozen leading stages of the model in `runner`, if `is_enabled` and the model has any.

    `tail_runner` runs the remaining stages, on datasets from `transform`. Without a trunk, that is the whole model.
    """

    def __init__(self, runner: ModelRunner, cache_directory: Path | None, *, is_enabled: bool) -> None:
        self.tail_runner = runner
        self._runner: ModelRunner | None = None
        self._cache: FeatureCache | None = None
        self._cached_dataset_count = 0
        if is_enabled and (parts := _split_model(runner.model)):
            self._runner, self.tail_runner = runner.with_model(parts[0]), runner.with_model(parts[1], "float32")
            self._cache = FeatureCache(cache_directory)

    @property
    def is_present(self) -> bool:
        return self._runner is not None

    def transform(
        self, dataset: BatchDataset, augmentations: Sequence[str] = (), *, is_cached: bool = False
    ) -> BatchDataset:
        """Return the tail's inputs for `dataset`. They are computed on demand."""
        if self._runner is None:
            return dataset
        self._cached_dataset_count += is_cached
        cache = self._cache if is_cached else None
        return _TrunkOutputs(self._runner, dataset, augmentations, cache, self._cached_dataset_count)

    def load_augmented_batch(
        self, tail_inputs: BatchDataset, indices: np.ndarray, augmentations: Sequence[str], rng: np.random.Generator
    ) -> TensorBatch:
        """Return the batch at `indices`: newly augmented without a trunk, and random cached views with one."""
        modality = self.tail_runner.modality
        if self._runner is None:
            return modality.augment_samples(*self.tail_runner.load_batch(tail_inputs, indices), augmentations)
        if augmentations and isinstance(tail_inputs, _TrunkOutputs):
            views = rng.integers(modality.get_view_count(len(tail_inputs)), size=len(indices))
            indices = indices + len(tail_inputs) * views
        return self.tail_runner.load_batch(tail_inputs, indices)

    def measure_activation_bytes(self, dataset: BatchDataset) -> int:
        """Return the bytes per sample that training needs, and select the memory format of both parts."""
        if self._runner is not None:
            self._runner.measure_activation_bytes(dataset)
        return self.tail_runner.measure_activation_bytes(self.transform(dataset))

    def clear_cache(self) -> None:
        """Discard the cached outputs, which is required after any tensor of the trunk changes."""
        if self._cache is not None:
            self._cache.clear()


def _split_model(model: nn.Module) -> tuple[nn.Sequential, nn.Sequential] | None:
    """Return the leading stages of `model` that have no trainable parameter, and the remaining stages.

    Returns None if `model` is not a Sequential, or if the leading stages have no parameters and so nothing to save.
    """
    stages = flatten_sequential(model)
    is_trainable = [any(parameter.requires_grad for parameter in stage.parameters()) for stage in stages]
    index = is_trainable.index(True) if any(is_trainable) else 0
    trunk, tail = nn.Sequential(*stages[:index]), nn.Sequential(*stages[index:])
    return (trunk, tail) if list(trunk.parameters()) else None


@dataclass(frozen=True, eq=False)
class _TrunkOutputs:
    """A `BatchDataset` of the outputs of the trunk in `runner` for the samples of `source`.

    Index `i + view * len(source)` is one fixed view of sample `i`: the original for view 0, and a result of
    `augmentations` for the others. Samples are computed one at a time, which keeps the peak memory low and makes each
    result independent of its batch.
    """

    runner: ModelRunner
    source: BatchDataset
    augmentations: Sequence[str]
    cache: FeatureCache | None
    dataset_id: int

    def __len__(self) -> int:
        return len(self.source)

    @property
    def is_labeled(self) -> bool:
        return self.source.is_labeled

    def get_batch(self, indices: np.ndarray) -> Batch:
        views, sample_indices = np.divmod(indices, len(self.source))
        outputs, targets = zip(*map(self._get_view, sample_indices.tolist(), views.tolist()), strict=True)
        return np.stack(outputs), np.stack(targets) if self.is_labeled else None

    def _get_view(self, sample_index: int, view: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the trunk's output and the target, which is empty if `source` is unlabeled."""
        inputs, targets = self.runner.load_batch(self.source, np.array([sample_index]))
        augment = cache(lambda: self._augment_sample(inputs, targets, sample_index, view))

        def get_or_compute(name: str, compute: Callable[[], torch.Tensor]) -> np.ndarray:
            if self.cache is None:
                return compute()[0].numpy(force=True)
            key = (self.dataset_id, sample_index, view, name)
            return self.cache.get_or_compute(key, lambda: compute()[0].numpy(force=True))

        output = get_or_compute("output", lambda: self._run_trunk(augment()[0]))
        if view and self.runner.modality.augments_targets:
            return output, get_or_compute("target", lambda: augment()[1])
        return output, (targets[0] if self.is_labeled else targets).numpy(force=True)

    def _augment_sample(self, inputs: torch.Tensor, targets: torch.Tensor, sample_index: int, view: int) -> TensorBatch:
        if not view:
            return inputs, targets
        modality = self.runner.modality
        with self.runner.accelerator.seed_rng(sample_index * modality.get_view_count(len(self)) + view):
            # Two copies, because an augmentation can leave the second half of a batch unchanged.
            inputs, targets = modality.augment_samples(
                torch.cat([inputs, inputs]), torch.cat([targets, targets]), self.augmentations
            )
        return inputs[:1], targets[:1]

    @torch.no_grad()
    def _run_trunk(self, inputs: torch.Tensor) -> torch.Tensor:
        self.runner.model.eval()
        return self.runner.forward(inputs)
