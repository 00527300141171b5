"""The differential privacy keys of [privacy], and the defaults and restrictions that they imply for other tables."""

import math
from dataclasses import replace
from typing import Any

from pydantic import Field, model_validator

from fedbn.config.base import ConfigSection
from fedbn.config.data import DataConfig
from fedbn.config.hyperparameters import Hyperparameters
from fedbn.config.method import MethodConfig
from fedbn.config.model import CUSTOM_REFERENCE, TIMM_PREFIX, ModelConfig
from fedbn.config.rounds import RoundsConfig
from fedbn.config.train import TrainConfig
from fedbn.errors import FedbnError, suggest_choice
from fedbn.formatting import format_truncated_list

DEFAULT_DELTA = 1e-5

_SUPPORTED_METHODS = ("fedbn", "fedavg")
_SUPPORTED_TRAIN_KEYS = ("epochs", "min_steps", "lr", "clip_norm")
_SERVER_KEYS = {"server_momentum", "server_whitening", "server_lr"}
_STEPS_PER_ROUND = 10
_HEAD_EPOCH_COUNT = 3  # a pass over cached features is cheap
_RUN_NOISE_STD = 0.12  # of each weight, if all steps of a run are noise
_LR_REFERENCE_FAN_IN = 256  # wider layers have smaller weights, which that much noise would overwrite
_MAX_LISTED_NAMES = 20


class DifferentialPrivacyConfig(ConfigSection):
    epsilon: float | None = Field(None, ge=0.1, le=1000)
    delta: float = Field(DEFAULT_DELTA, ge=1e-10, le=1e-3)
    ranges: dict[str, tuple[float, float]] = Field({})  # of each numeric input; replaces the local input scaler

    @property
    def is_differentially_private(self) -> bool:
        return self.epsilon is not None

    @model_validator(mode="after")
    def _validate_keys(self) -> "DifferentialPrivacyConfig":
        if self.epsilon is None and (self.ranges or self.delta != DEFAULT_DELTA):
            raise ValueError("delta and ranges have no effect without epsilon: set epsilon")
        for name, (low, high) in self.ranges.items():
            if low >= high:
                raise ValueError(f"ranges.{name}: expected [low, high] with low below high, not {[low, high]}")
        return self


def apply_private_defaults(tables: Any) -> Any:
    """Return the unvalidated `tables` of a task, with the defaults for `privacy.epsilon` if they set it."""
    if not isinstance(tables, dict):
        return tables
    privacy, data, model, train = (tables.get(name, {}) for name in ("privacy", "data", "model", "train"))
    if not all(isinstance(table, dict) for table in (privacy, data, model, train)) or privacy.get("epsilon") is None:
        return tables
    name = str(model.get("name"))
    is_built_in = not (name == "custom" or CUSTOM_REFERENCE.fullmatch(name) or name.startswith(TIMM_PREFIX))
    if model.get("trainable") == "tail" or (model.get("pretrained") and model.get("trainable") is None):
        model = model | {"trainable": "head"}  # the tail has too many weights to train under noise
    elif is_built_in and not model.get("pretrained") and model.get("trainable") != "head":
        model = {"norm": "group"} | model
    return tables | {"data": {"test_fraction": 0} | data, "model": model, "train": {"validation_fraction": 0} | train}


def validate_private_task(
    privacy: DifferentialPrivacyConfig,
    data: DataConfig,
    model: ModelConfig,
    method: MethodConfig,
    train: TrainConfig,
    rounds: RoundsConfig,
) -> None:
    """Raise `FedbnError` for a key that private training would ignore, or that makes one sample affect another."""
    if method.name not in _SUPPORTED_METHODS:
        raise FedbnError(f"privacy.epsilon does not cover method {method.name}: use {' or '.join(_SUPPORTED_METHODS)}")
    if data.get_task_type().has_box_targets:
        raise FedbnError(f"privacy.epsilon does not cover task_type {data.task_type}: remove one of the two keys")
    is_set_by_key = {
        **{f"train.{key}": value is not None for key, value in train if key not in _SUPPORTED_TRAIN_KEYS},
        "train.validation_fraction": train.validation_fraction != 0,
        "data.test_fraction": data.test_fraction != 0,
        "method.local_head": method.local_head,
        "method.proximal_mu": bool(method.proximal_mu),
        "rounds.early_stopping_rounds": rounds.early_stopping_rounds is not None,
    }
    if keys := [key for key, is_set in is_set_by_key.items() if is_set]:
        raise FedbnError(f"privacy.epsilon cannot be combined with {', '.join(keys)}: remove the key")
    if train.clip_norm == 0:
        raise FedbnError("privacy.epsilon needs a positive train.clip_norm, not 0")
    _validate_ranges(privacy, [] if model.is_custom else list(filter(None, data.get_modality().measurement_names)))


def resolve_private_hyperparameters(
    model: ModelConfig, method: MethodConfig, train: TrainConfig, rounds: RoundsConfig
) -> Hyperparameters:
    """Return the hyperparameters for DP-SGD. `lr` is the root mean square of each step, as it roughly is for Adam."""
    step_count, is_head_only = train.min_steps or _STEPS_PER_ROUND, model.trainable_scope == "head"
    defaults = Hyperparameters(
        epochs=_HEAD_EPOCH_COUNT if is_head_only else 1,
        min_steps=step_count,
        optimizer="adam",
        lr=_RUN_NOISE_STD / math.sqrt(rounds.count * step_count),
        lr_reference_fan_in=math.inf if is_head_only or train.lr else _LR_REFERENCE_FAN_IN,
        weight_decay=0,
        clip_norm=1,
        balance=0,
        freezes_statistics=True,
    )
    return replace(
        defaults,
        **train.model_dump(include=set(_SUPPORTED_TRAIN_KEYS), exclude_none=True),
        **method.model_dump(include=_SERVER_KEYS, exclude_none=True),
    )


def _validate_ranges(privacy: DifferentialPrivacyConfig, input_names: list[str]) -> None:
    if unknown_names := sorted(privacy.ranges.keys() - input_names):
        remedy = suggest_choice(unknown_names[0], input_names) if input_names else "remove it"
        raise FedbnError(f"privacy.ranges: {unknown_names[0]!r} is not a numeric input of a built-in model, {remedy}")
    if missing_names := [name for name in input_names if name not in privacy.ranges]:
        raise FedbnError(
            "privacy.epsilon cannot scale inputs by a device's own statistics: give the typical range of "
            f"{format_truncated_list(missing_names, _MAX_LISTED_NAMES)} in [privacy], "
            f'as in ranges."{missing_names[0]}" = [LOW, HIGH]'
        )
