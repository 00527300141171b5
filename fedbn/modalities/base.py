"""The base class of modalities."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedbn.errors import FedbnError
from fedbn.modalities.decoder import Decoder
from fedbn.readers.limits import MAX_SAMPLE_VALUES
from fedbn.task_types.base import DataTable, TaskType

if TYPE_CHECKING:
    from torch import Tensor

Augmentation = Callable[["Tensor"], "Tensor"]
"""A random, class-preserving transform of a batch of raw inputs. It does not modify its argument."""
_VIEW_COUNT = 4


class Modality:
    """Defines the input arrays, decoder, augmentations and default hyperparameters of one [data] table.

    Subclasses import torch only inside augmentation functions, because the inference runtime uses the other hooks.
    """

    name: ClassVar[str]
    """The value of `data.kind` that selects this class."""
    decoder_class: ClassVar[type[Decoder]]
    shape_axes: ClassVar[tuple[str, ...]]
    """The name of each entry of `data.shape`."""
    config_keys: ClassVar[tuple[str, ...]] = ()
    """The [data] keys that are valid only for the modalities that list them here."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Overrides of the global defaults, by field name of `Hyperparameters`."""
    augmentations: ClassVar[Mapping[str, Augmentation]] = {}
    """The valid values of `train.augment`, and their functions."""
    style_augmentations: ClassVar[tuple[str, ...]] = ()
    """The `augmentations` that simulate other clients' sensors."""
    augments_targets: ClassVar[bool] = False
    """Whether `augment_samples` changes the targets."""
    input_dtype: ClassVar[str] = "float32"
    max_sample_values: ClassVar[int] = MAX_SAMPLE_VALUES
    is_time_ordered: ClassVar[bool] = False
    """Whether the test split must be the last samples, because consecutive samples are correlated."""
    supports_online_bn: ClassVar[bool] = True
    prefers_channels_last: ClassVar[bool] = False
    """Whether training should try the `torch.channels_last` memory format."""
    accepts_string_sample: ClassVar[bool] = False
    """Whether a `str` passed for prediction is the sample itself rather than a path."""
    dummy_input_scale: ClassVar[float] = 1
    """The upper bound of the values from `make_dummy_inputs`."""

    def __init__(self, table: DataTable) -> None:
        self.table = table

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the model's input for one sample."""
        return tuple(self.table["shape"])

    @property
    def input_columns(self) -> list[str]:
        """The CSV columns that contain the input."""
        return list(self.table["features"])

    @property
    def storage_dtype(self) -> str:
        """The dtype of the inputs in the cache."""
        return self.input_dtype

    @property
    def measurement_names(self) -> list[str | None]:
        """The name of each index on an input's first axis that has unbounded values, and None for the other indices."""
        return []

    def validate_config(self) -> None:
        """Raise `FedbnError` if the [data] table is invalid for this modality."""
        shape = list(self.input_shape)
        if len(shape) != len(self.shape_axes):
            raise FedbnError(f"kind {self.name} needs shape = [{', '.join(self.shape_axes)}], not {shape}")
        if math.prod(shape) > self.max_sample_values:
            raise FedbnError(f"a sample of shape {shape} exceeds the limit of {self.max_sample_values:,} values")

    def create_decoder(self, task_type: TaskType) -> Decoder:
        """Return the decoder for inputs of this modality and targets of `task_type`."""
        return self.decoder_class(self.table, task_type, self.input_shape, self.input_dtype)

    def make_dummy_inputs(self, sample_count: int) -> np.ndarray:
        """Return a deterministic batch of `sample_count` valid inputs, generated without data."""
        rng = np.random.default_rng(sample_count)
        sample_scales = rng.uniform(0.2, 1, (sample_count,) + (1,) * len(self.input_shape))
        values = rng.random((sample_count, *self.input_shape)) * sample_scales * self.dummy_input_scale
        return values.astype(self.input_dtype)

    def augment_batch(self, batch: Tensor, names: Iterable[str]) -> Tensor:
        """Return `batch` with the augmentations in `names` applied in order."""
        for name in names:
            batch = self.augmentations[name](batch)
        return batch

    def augment_samples(self, batch: Tensor, targets: Tensor, names: Iterable[str]) -> tuple[Tensor, Tensor]:
        """Return the result of `augment_batch`, and the targets that match it."""
        return self.augment_batch(batch, names), targets

    def get_view_count(self, sample_count: int) -> int:
        """Return the number of cached views of each of `sample_count` augmented samples, including the original."""
        return _VIEW_COUNT

    def exclude_style_augmentations(self, names: Iterable[str]) -> list[str]:
        """Return `names` without `style_augmentations`, whose outputs never occur in this client's own data."""
        return [name for name in names if name not in self.style_augmentations]
