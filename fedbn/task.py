"""The task file: the configuration that the coordinator and all clients of a run have in common."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator, model_validator

from fedbn.config.base import ConfigSection, load_toml, validate_config
from fedbn.config.data import DataConfig
from fedbn.config.differential_privacy import (
    apply_private_defaults,
    resolve_private_hyperparameters,
    validate_private_task,
)
from fedbn.config.hyperparameters import Hyperparameters, resolve_hyperparameters
from fedbn.config.method import MethodConfig
from fedbn.config.model import ModelConfig
from fedbn.config.privacy import PrivacyConfig
from fedbn.config.rounds import RoundsConfig
from fedbn.config.train import TrainConfig
from fedbn.config.wire import WireConfig
from fedbn.errors import FedbnError
from fedbn.identifiers import DEFAULT_RUN, is_valid_name
from fedbn.limits import MAX_TASK_BYTES
from fedbn.methods.base import Method
from fedbn.methods.registry import METHODS, validate_method_config
from fedbn.models.registry import validate_model_config


class Task(ConfigSection):
    name: str = DEFAULT_RUN
    seed: int = Field(0, ge=0, lt=2**32)
    data: DataConfig
    model: ModelConfig
    method: MethodConfig = Field(default_factory=lambda: MethodConfig.model_validate({}))
    train: TrainConfig = Field(default_factory=lambda: TrainConfig.model_validate({}))
    rounds: RoundsConfig = Field(default_factory=lambda: RoundsConfig.model_validate({}))
    wire: WireConfig = Field(default_factory=WireConfig)
    privacy: PrivacyConfig = Field(default_factory=lambda: PrivacyConfig.model_validate({}))

    @model_validator(mode="before")
    @classmethod
    def _apply_private_defaults(cls, tables: Any) -> Any:
        return apply_private_defaults(tables)

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not is_valid_name(name):
            raise ValueError(f"expected 1 to 64 letters, digits, '_' or '-', not {name!r:.70}")
        return name

    @model_validator(mode="after")
    def _validate_against_registries(self) -> "Task":
        try:
            validate_model_config(self.model, self.data)
            validate_method_config(self.method)
            resolve_hyperparameters(self.data, self.train, self.method, self.model)
            if self.data.get_task_type().detects_anomalies:
                self._validate_anomaly_detection()
            if self.privacy.is_differentially_private:
                validate_private_task(self.privacy, self.data, self.model, self.method, self.train, self.rounds)
        except FedbnError as error:
            raise ValueError(str(error)) from error
        return self

    def _validate_anomaly_detection(self) -> None:
        for is_set, key, reason in (
            (self.privacy.is_differentially_private, "privacy.epsilon", "scales its features by all local samples"),
            (self.rounds.early_stopping_rounds, "rounds.early_stopping_rounds", "has no labels to stop on"),
            (self.train.validation_fraction == 0, "train.validation_fraction = 0", "sets its threshold on that split"),
        ):
            if is_set:
                raise FedbnError(f"anomaly detection {reason}, so it cannot be combined with {key}: remove the key")

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The keys of [train] and [method], with defaults for those that the task omits."""
        if self.privacy.is_differentially_private:
            return resolve_private_hyperparameters(self.model, self.method, self.train, self.rounds)
        return resolve_hyperparameters(self.data, self.train, self.method, self.model)

    def create_method(self) -> Method:
        return METHODS[self.method.name](self.method, self.hyperparameters, self.rounds.count)

    def with_overrides(self, **overrides: Any) -> "Task":
        """Return a validated copy with keys replaced, as in `task.with_overrides(seed=1, method={"name": "local"})`."""
        tables = self.model_dump(exclude_unset=True)
        for key, value in overrides.items():
            tables[key] = {**tables.get(key, {}), **value} if isinstance(value, dict) else value
        return parse_task(tables)


def load_task(path: str | Path) -> Task:
    """Read and validate the task file at `path`."""
    path = Path(path)
    return parse_task(load_toml(path, "task file", MAX_TASK_BYTES), str(path))


def parse_task(tables: dict[str, Any], source: str = "the task") -> Task:
    """Validate `tables`, the content of a task file. Error messages start with `source`."""
    return validate_config(Task, tables, source)


def resolve_model_path(task: Task, task_file: Path) -> str | None:
    """Return `task.model.name` relative to `task_file` if it is FILE.py:FUNCTION, and None otherwise.

    The result is executed as code, so never call this for a task received from the network.
    """
    return str(task_file.parent / task.model.name) if ":" in task.model.name else None
