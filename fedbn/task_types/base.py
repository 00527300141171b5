"""The base class of task types, and the loss and metric objects that they create."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.csv_reader import CsvReader, Row
from fedbn.readers.names import NameIndex

if TYPE_CHECKING:
    from torch import Tensor

DataTable = Mapping[str, Any]
"""The [data] table of a task with its defaults filled in, as stored in ONNX metadata."""
ArraySpec = tuple[tuple[int, ...], str]
"""The shape and dtype of one sample's array."""
Target = str | np.ndarray
"""A class label as written in the data, or an array that matches `TaskType.get_target_spec`."""
BatchFunction = Callable[["Tensor", "Tensor"], "Tensor"]
"""Maps a batch's outputs and targets to a scalar: the mean over the batch."""


@dataclass(frozen=True, eq=False)
class Loss:
    """A training loss, and the `bias_correction` to add to the final head's bias after training with it."""

    compute: BatchFunction
    bias_correction: np.ndarray | None = None


class MetricAccumulator(ABC):
    """Accumulates metrics over batches. The mean of `custom_metric` is reported under the name "metric"."""

    def __init__(self, custom_metric: BatchFunction | None) -> None:
        self.sample_count = 0
        self._custom_metric = custom_metric
        self._custom_metric_sum = 0.0

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        """Add one batch of model `outputs` and their `targets`."""
        import torch

        self.sample_count += len(targets)
        with torch.no_grad():
            if self._custom_metric is not None:
                self._custom_metric_sum += float(self._custom_metric(outputs, targets)) * len(targets)
            self._accumulate_batch(outputs, targets)

    def compute(self, prefix: str = "") -> dict[str, float]:
        """Return the finite metrics, with `prefix` prepended to each name."""
        metrics = self._compute_metrics()
        if self._custom_metric is not None:
            metrics["metric"] = self._custom_metric_sum / self.sample_count
        return {prefix + name: float(value) for name, value in metrics.items() if math.isfinite(value)}

    def compute_class_metrics(self) -> dict[int, dict[str, float]]:
        """Return the metrics of each class index, for a task type that a confusion matrix does not describe."""
        return {}

    @abstractmethod
    def _accumulate_batch(self, outputs: Tensor, targets: Tensor) -> None:
        """Add one batch to the running sums."""

    @abstractmethod
    def _compute_metrics(self) -> dict[str, float]:
        """Return the task type's metrics, computed from the running sums."""


class TaskType(ABC):
    """Defines the targets, loss, metrics and output decoding of one [data] table.

    Subclasses import torch only inside the hooks that need it, because the inference runtime uses the other hooks.
    """

    name: ClassVar[str]
    """The value of `data.task_type` that selects this class."""
    output_key: ClassVar[str]
    """The [data] key that lists the names of the model's outputs. Empty if `output_names` needs no key."""
    metric_names: ClassVar[tuple[str, ...]]
    """The metrics that `create_metrics` reports. The first is the primary metric."""
    minimized_metrics: ClassVar[tuple[str, ...]] = ()
    """The entries of `metric_names` for which a lower value is better."""
    has_class_labels: ClassVar[bool] = False
    """Whether each target is one label from `data.classes`."""
    has_continuous_targets: ClassVar[bool] = False
    """Whether targets are real values, which built-in models scale by `data.ranges`."""
    detects_anomalies: ClassVar[bool] = False
    """Whether the model's output is an anomaly score, which is trained without targets and has a local threshold."""
    has_box_targets: ClassVar[bool] = False
    """Whether each target is a box array, as `fedbn.task_types.object_detection.boxes` defines it."""
    has_sequence_output: ClassVar[bool] = False
    """Whether the model has one output vector for each index of the input sequence."""
    is_time_ordered: ClassVar[bool] = False
    """Whether the test split must be the last samples, because consecutive samples are correlated."""
    ignored_directories: ClassVar[tuple[str, ...]] = ()
    """The top-level directories of the data that contain no samples."""
    transfer_defaults: ClassVar[Mapping[str, Any]] = {}
    """Overrides of the default hyperparameters for a pretrained model. `lr` is for Adam."""

    def __init__(self, table: DataTable) -> None:
        self.table = table

    @property
    def output_names(self) -> list[str]:
        """The name of each index on the last axis of the model's output."""
        return list(self.table[self.output_key])

    @property
    def primary_metric(self) -> str:
        return self.metric_names[0]

    @property
    def target_columns(self) -> list[str]:
        """The CSV columns that contain the target."""
        return []

    @classmethod
    def is_ignored_file(cls, relative_path: Path) -> bool:
        return len(relative_path.parts) > 1 and relative_path.parts[0] in cls.ignored_directories

    @cached_property
    def known_labels(self) -> NameIndex:
        """The labels that the task names."""
        return NameIndex(self.table["classes"])

    def is_known_label(self, label: str) -> bool:
        return self.known_labels.find_index(label) is not None

    def get_default_target(self, directory_label: str | None, *, has_known_directory: bool) -> Target | None:
        """Return the target of a sample that has none of its own, or None if it is unlabeled.

        `has_known_directory` is whether the `directory_label` of any sample of the data is a known label.
        """
        return directory_label if self.has_class_labels else None

    def validate_config(self) -> None:  # noqa: B027 (an optional hook)
        """Raise `FedbnError` if the [data] table is invalid for this task type."""

    def adjust_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the default hyperparameters, given the modality's `defaults`. Omitted keys use the global default."""
        return dict(defaults)

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the model's output for one sample of `input_shape`."""
        return (*(input_shape if self.has_sequence_output else ()), len(self.output_names))

    @abstractmethod
    def get_target_spec(self, input_shape: tuple[int, ...]) -> ArraySpec:
        """Return the shape and dtype of the encoded target for one sample of `input_shape`."""

    def parse_array_target(self, value: Any, input_shape: tuple[int, ...], location: str) -> Target:
        """Return the target for `value`, an element of a target array. `location` names the sample in errors."""
        array = np.asarray(value)
        shape, dtype = self.get_target_spec(input_shape)
        if array.size != math.prod(shape) or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise FedbnError(
                f"{location}: the target must be {math.prod(shape)} finite numbers, not {array.tolist()!r:.60}"
            )
        return array.reshape(shape).astype(dtype)

    def parse_row_target(self, reader: CsvReader, row: Row) -> Target | None:
        """Return the target in the `target_columns` of `row`, or None if it is missing."""
        return None

    @abstractmethod
    def create_loss(
        self,
        *,
        label_smoothing: float,
        balance: float,
        get_class_counts: Callable[[], np.ndarray] | None,
        corrects_bias: bool,
    ) -> Loss:
        """Return the training loss.

        Args:
            label_smoothing: The value of `train.label_smoothing`.
            balance: The value of `train.balance`.
            get_class_counts: Counts the training samples of each class. None if the data is unlabeled.
            corrects_bias: Whether the caller adds `Loss.bias_correction` to the final head's bias.
        """

    @abstractmethod
    def create_metrics(
        self, custom_metric: BatchFunction | None = None, *, skip_expensive: bool = False
    ) -> MetricAccumulator:
        """Return an empty accumulator. `skip_expensive` omits the metrics that would slow down a training step."""

    def select_output(self, input_array: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the vector of one sample's `logits` that `decode_output` takes."""
        return logits

    @abstractmethod
    def decode_output(self, logits: np.ndarray) -> tuple[str | float, float | None, np.ndarray]:
        """Return the predicted label, its probability (or None), and one value for each of `output_names`."""

    @abstractmethod
    def get_predictions(self, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """Return the predictions for a batch, encoded like its targets."""

    @abstractmethod
    def measure_agreement(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return the agreement of `predictions` with `targets` in percent, where 100 means that they are equal."""

    @abstractmethod
    def group_outputs(self, logits: np.ndarray) -> np.ndarray:
        """Return a group index for each row of `logits`, such that similar predictions are in one group."""
