"""The [data] table of a task: the definition of a sample, on every client and in every exported file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveInt, field_validator, model_validator

from fedbn.config.base import ConfigSection
from fedbn.errors import FedbnError, suggest_choice
from fedbn.modalities.base import Modality
from fedbn.modalities.decoder import LATEST_DECODER_VERSION, Decoder
from fedbn.modalities.registry import MODALITIES, create_decoder, create_modality, get_modality_class
from fedbn.readers.limits import MAX_OUTPUTS
from fedbn.readers.names import validate_distinct_names
from fedbn.task_types.anomaly_detection import DEFAULT_FALSE_ALARM_RATE
from fedbn.task_types.base import TaskType
from fedbn.task_types.registry import create_task_type, get_task_type_class

_VERSION_1_KEYS = frozenset(
    ["kind", "shape", "classes", "targets", "ranges", "vocabulary", "label", "features", "categories", "text"]
) | {"buckets", "recording", "stride", "split", "test_fraction"}


class DataConfig(ConfigSection):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    kind: str
    # Not serialized when unset, so that the table equals the one in a store or an ONNX file that lacks the key.
    task_type: str | None = Field(None, exclude_if=lambda name: name is None)
    # Version 1 is the decoding of a store or an ONNX file that lacks this key. It is frozen.
    decoder_version: int = Field(LATEST_DECODER_VERSION, ge=1, le=LATEST_DECODER_VERSION)
    shape: list[PositiveInt] = Field([])
    pixel_range: tuple[float, float] | None = Field(None, exclude_if=lambda bounds: bounds is None)
    sample_rate: PositiveInt | None = Field(None, exclude_if=lambda rate: rate is None)

    classes: list[str] = Field([], max_length=MAX_OUTPUTS)
    targets: list[str] = Field([], max_length=MAX_OUTPUTS)
    ranges: dict[str, tuple[float, float]] = Field({})
    vocabulary: list[str] = Field([], max_length=MAX_OUTPUTS)

    label: str = "label"
    normal_labels: list[str] = Field([], max_length=MAX_OUTPUTS, exclude_if=lambda labels: not labels)
    first_class_index: Literal[0, 1] | None = Field(None, exclude_if=lambda index: index is None)
    features: list[str] = Field([])
    units: dict[str, str] = Field({}, exclude_if=lambda units: not units)
    categories: dict[str, list[str]] = Field({})
    text: str = "text"
    buckets: int = Field(8192, ge=16, le=1 << 20)
    recording: str = "recording"
    stride: PositiveInt | None = None

    split: str = "split"
    test_fraction: float = Field(0.2, ge=0, le=0.9)
    false_alarm_rate: float = Field(
        DEFAULT_FALSE_ALARM_RATE, ge=1e-6, le=0.25, exclude_if=lambda rate: rate == DEFAULT_FALSE_ALARM_RATE
    )

    @property
    def is_time_ordered(self) -> bool:
        """Whether held-out samples must be the last ones, because consecutive samples are correlated."""
        return self.get_modality().is_time_ordered or self.get_task_type().is_time_ordered

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the model's input for one sample."""
        return self.get_modality().input_shape

    @property
    def input_dtype(self) -> str:
        return self.get_modality().input_dtype

    @property
    def output_size(self) -> int:
        """The length of the last axis of the model's output."""
        return len(self.get_task_type().output_names)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the model's output for one sample."""
        return self.get_task_type().get_output_shape(self.input_shape)

    def with_keys(self, keys: dict[str, Any]) -> "DataConfig":
        """Return a validated copy in which `keys` are replaced."""
        return DataConfig(**self.model_dump() | keys) if keys else self

    def get_modality(self) -> Modality:
        return create_modality(vars(self))

    def get_task_type(self) -> TaskType:
        return create_task_type(vars(self))

    def create_decoder(self) -> Decoder:
        return create_decoder(vars(self))

    def get_default_hyperparameters(self) -> dict[str, Any]:
        """Return the modality's overrides of the `Hyperparameters` defaults, adjusted by the task type."""
        return self.get_task_type().adjust_defaults(self.get_modality().defaults)

    @model_validator(mode="before")
    @classmethod
    def _detect_stored_version_1(cls, table: Any) -> Any:
        """Default `decoder_version` to 1 for a serialized table, which unlike a task file has every version 1 key."""
        if isinstance(table, dict) and table.keys() >= _VERSION_1_KEYS:
            return {"decoder_version": 1, **table}
        return table

    @field_validator("kind")
    @classmethod
    def _validate_modality_name(cls, name: str) -> str:
        with _raise_as_value_error():
            return get_modality_class(name).name

    @field_validator("task_type")
    @classmethod
    def _validate_task_type_name(cls, name: str | None) -> str | None:
        with _raise_as_value_error():
            return None if name is None else get_task_type_class(name).name

    @model_validator(mode="after")
    def _validate_consistency(self) -> "DataConfig":
        with _raise_as_value_error():
            self._validate_modality_keys()
            modality, task_type = self.get_modality(), self.get_task_type()
            _validate_subset("ranges", list(self.ranges), "targets", self.targets)
            _validate_subset("categories", list(self.categories), "features", self.features)
            _validate_subset("units", list(self.units), "features or targets", [*self.features, *self.targets])
            if self.normal_labels and not task_type.detects_anomalies:
                raise FedbnError(f"normal_labels is for task_type anomaly_detection, not {task_type.name}: remove it")
            task_type.validate_config()
            modality.validate_config()
            validate_distinct_names(
                "the columns (inputs, label or targets, and split)",
                [*modality.input_columns, *task_type.target_columns, self.split],
            )
        return self

    def _validate_modality_keys(self) -> None:
        """Raise `FedbnError` if a key is set that only other modalities accept."""
        for key, value in self:
            modality_names = [name for name, modality in MODALITIES.items() if key in modality.config_keys]
            if value and modality_names and self.kind not in modality_names:
                raise FedbnError(f"{key} is for kind {' or '.join(modality_names)}, not {self.kind}: remove it")


@contextmanager
def _raise_as_value_error() -> Iterator[None]:
    """Convert `FedbnError` to `ValueError`, which pydantic reports together with the key's path."""
    try:
        yield
    except FedbnError as error:
        raise ValueError(str(error)) from error


def _validate_subset(key: str, names: list[str], superset_key: str, valid_names: list[str]) -> None:
    if unknown_names := set(names) - set(valid_names):
        name = min(unknown_names)
        remedy = suggest_choice(name, valid_names) if valid_names else "remove it"
        raise FedbnError(f"{key}: {name!r} is not in {superset_key}, {remedy}")
