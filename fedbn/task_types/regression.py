"""Regression: predict one real value for each of `data.targets`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.csv_reader import CsvReader, Row
from fedbn.task_types.base import ArraySpec, BatchFunction, Loss, MetricAccumulator, TaskType

if TYPE_CHECKING:
    from torch import Tensor

_MIN_DEFAULT_LR = 0.02
_ERROR_QUANTILE, _MAX_ERROR_RATIO = 0.85, 4
# An augmentation preserves a sample's class but can change a measured value. The other keys are tuned for classes.
_IGNORED_MODALITY_DEFAULTS = ("augment", "head_lr_scale", "weight_decay", "small_dataset_weight_decay")


class Regression(TaskType):
    name = "regression"
    output_key = "targets"
    metric_names = ("rmse", "mae")
    minimized_metrics = ("rmse", "mae")
    has_continuous_targets = True

    @property
    def target_columns(self) -> list[str]:
        return self.output_names

    def validate_config(self) -> None:
        for target, (low, high) in self.table["ranges"].items():
            if low >= high:
                raise FedbnError(f"ranges.{target}: expected [low, high] with low below high, not {[low, high]}")

    def adjust_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        adjusted = {key: value for key, value in defaults.items() if key not in _IGNORED_MODALITY_DEFAULTS}
        if "lr" in adjusted:
            adjusted["lr"] = max(adjusted["lr"], _MIN_DEFAULT_LR)
        return adjusted

    def get_target_spec(self, input_shape: tuple[int, ...]) -> ArraySpec:
        return (len(self.output_names),), "float32"

    def parse_row_target(self, reader: CsvReader, row: Row) -> np.ndarray | None:
        values = [reader.parse_float(row, column) if column in row else math.nan for column in self.target_columns]
        return None if any(map(math.isnan, values)) else np.array(values, dtype=np.float32)

    def create_loss(
        self,
        *,
        label_smoothing: float,
        balance: float,
        get_class_counts: Callable[[], np.ndarray] | None,
        corrects_bias: bool,
    ) -> Loss:
        return Loss(_compute_robust_squared_error)

    def create_metrics(
        self, custom_metric: BatchFunction | None = None, *, skip_expensive: bool = False
    ) -> MetricAccumulator:
        return _RegressionAccumulator(custom_metric)

    def decode_output(self, logits: np.ndarray) -> tuple[float, None, np.ndarray]:
        return float(logits[0]), None, logits

    def get_predictions(self, inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return logits

    def measure_agreement(self, predictions: np.ndarray, targets: np.ndarray) -> float:
        """Return 100 minus the mean absolute error, in percent of the mean absolute deviation of `targets`."""
        scale = np.abs(targets - targets.mean(0)).mean(0) + 1e-12
        return float(100 * (1 - (np.abs(predictions - targets).mean(0) / scale).mean()))

    def group_outputs(self, logits: np.ndarray) -> np.ndarray:
        """Return the quartile index of each row's first output."""
        first_output = logits[:, 0]
        return np.digitize(first_output, np.quantile(first_output, [0.25, 0.5, 0.75]))


def _compute_robust_squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the mean squared error, continued linearly above `_MAX_ERROR_RATIO` times the batch's `_ERROR_QUANTILE`.

    This is a Huber loss that needs no scale, so that an extreme target cannot dominate a step in any units.
    """
    errors = (outputs - targets).abs()
    threshold = _MAX_ERROR_RATIO * errors.detach().quantile(_ERROR_QUANTILE, dim=0, interpolation="lower")
    bounded_errors = errors.minimum(threshold.where(threshold > 0, math.inf))
    return (bounded_errors * (2 * errors - bounded_errors)).mean()


class _RegressionAccumulator(MetricAccumulator):
    def __init__(self, custom_metric: BatchFunction | None) -> None:
        super().__init__(custom_metric)
        self._absolute_error_sum = 0.0
        self._squared_error_sum = 0.0

    def _accumulate_batch(self, outputs: Tensor, targets: Tensor) -> None:
        errors = (outputs - targets).double()
        self._absolute_error_sum += errors.abs().mean(1).sum().item()
        self._squared_error_sum += errors.square().mean(1).sum().item()

    def _compute_metrics(self) -> dict[str, float]:
        return {
            "mae": self._absolute_error_sum / self.sample_count,
            "rmse": math.sqrt(self._squared_error_sum / self.sample_count),
        }
