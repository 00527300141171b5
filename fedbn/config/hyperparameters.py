"""Resolves hyperparameters: modality and task-type defaults, then transfer-learning ones, then the task's keys."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from fedbn.config.data import DataConfig
from fedbn.config.method import MethodConfig
from fedbn.config.model import ModelConfig
from fedbn.config.train import TrainConfig
from fedbn.errors import FedbnError
from fedbn.tensors import TensorInfo

_SMALL_DATASET_STEP_COUNT = 20
_DEFAULT_ADAM_LR = 0.002
_TRANSFER_SGD_LR = 5e-3
_FULL_FINETUNING_LR_FACTOR = 1 / 3
_TRANSFER_DEFAULTS: dict[str, Any] = {
    "optimizer": "adam",
    "lr": 3e-4,
    "min_steps": 5,
    "batch_size": 16,
    "lr_reference_fan_in": math.inf,
    "weight_decay": 0.0,
    "balance": 1.0,
    "freezes_statistics": True,
}


@dataclass(frozen=True)
class Hyperparameters:
    """A field that has the name of a [train] or [method] key is overridden by that key."""

    epochs: int = 1
    min_steps: int = 10
    max_steps: int | None = None
    batch_size: int = 32
    optimizer: str = "sgd"
    lr: float = 0.05
    lr_reference_fan_in: float = 1024
    norm_lr_scale: float = 1.0
    head_lr_scale: float = 1.0
    scale_head_lr_by_fan_in: bool = True
    momentum: float = 0.9
    weight_decay: float = 5e-4
    small_dataset_weight_decay: float = 0.0
    schedule: str = "cosine"
    clip_norm: float = 5.0
    label_smoothing: float = 0.0
    balance: float = 0.2
    augment: tuple[str, ...] = ()
    missing_class_augment: tuple[str, ...] = ()
    """Additions to the default `augment`, for a client that lacks classes."""
    missing_class_margin_fraction: float = 0.1
    """The final increase of the logits of the classes that a client lacks, relative to its samples' margin."""
    screens_augmentations: bool = True
    """Whether a client disables the entries of `augment` that make its classes indistinguishable."""
    freezes_statistics: bool = False
    """Whether BatchNorm layers normalize with their running statistics during training."""
    closed_form_class_count: int = 0
    """The number of outputs of a head that is initialized by ridge regression, or 0 for none."""
    precision: str = "fp32"
    late_joiner_epochs: int = 0
    server_momentum: float = 0.0
    server_whitening: float = 0.0
    server_lr: float = 1.0

    def scale_for_client(self, steps_per_round: int, max_fan_in: int) -> "Hyperparameters":
        """Return a copy scaled for a client's `steps_per_round` and the model's `max_fan_in`.

        `small_dataset_weight_decay` falls as `steps_per_round` grows, because strong decay underfits large datasets.
        An SGD step changes a unit's output in proportion to its fan-in, so `lr` falls above `lr_reference_fan_in`.
        `head_lr_scale` then rises by the same factor, up to 1, because both reductions together underfit a new head.
        """
        weight_decay = self.small_dataset_weight_decay * min(1, _SMALL_DATASET_STEP_COUNT / steps_per_round)
        lr_factor = min(1, self.lr_reference_fan_in / max_fan_in)
        head_lr_scale = min(1, self.head_lr_scale / lr_factor) if self.scale_head_lr_by_fan_in else self.head_lr_scale
        return replace(
            self, lr=self.lr * lr_factor, head_lr_scale=head_lr_scale, weight_decay=max(self.weight_decay, weight_decay)
        )

    def get_lr_scale(self, tensor: TensorInfo) -> float:
        """Return the multiplier of `lr` for `tensor`. The head has its own, as no BatchNorm layer damps its steps."""
        return self.norm_lr_scale if tensor.is_norm_state else self.head_lr_scale if tensor.in_head else 1


def resolve_hyperparameters(
    data: DataConfig, train: TrainConfig, method: MethodConfig, model: ModelConfig | None = None
) -> Hyperparameters:
    """Return the defaults for `data` and `model`, overridden by `train` and `method`. Explicit values are not scaled.

    Raises `FedbnError` if `train.augment` names an augmentation that the modality does not have.
    """
    provided = train.model_dump(exclude_none=True) | method.model_dump(exclude_none=True)
    values = dict(data.get_default_hyperparameters())
    if model is not None and model.is_transfer_learning:
        values = _get_transfer_defaults(data, model, train) | {"precision": values.get("precision", "fp32")}
    elif provided.get("optimizer") == "adam":
        values.update(lr=_DEFAULT_ADAM_LR, norm_lr_scale=1, head_lr_scale=1, lr_reference_fan_in=math.inf)
    if "lr" in provided:
        values.update(lr_reference_fan_in=math.inf)
    if "head_lr_scale" in provided:
        values.update(scale_head_lr_by_fan_in=False)
    if "weight_decay" in provided:
        values.update(small_dataset_weight_decay=0)
    if "augment" in provided:
        values.update(screens_augmentations=False, missing_class_augment=())
    values |= {field.name: provided[field.name] for field in fields(Hyperparameters) if field.name in provided}
    hyperparameters = Hyperparameters(**values)

    valid_names = data.get_modality().augmentations
    for name in hyperparameters.augment:
        if name not in valid_names:
            raise FedbnError(
                f"train.augment: {name!r:.60} does not apply to {data.kind} data, "
                f"whose choices are: {', '.join(valid_names) or 'none'}"
            )
    return hyperparameters


def _get_transfer_defaults(data: DataConfig, model: ModelConfig, train: TrainConfig) -> dict[str, Any]:
    defaults = _TRANSFER_DEFAULTS | dict(data.get_task_type().transfer_defaults)
    lr = _TRANSFER_SGD_LR if train.optimizer == "sgd" else defaults["lr"]
    return defaults | {
        "lr": lr * _FULL_FINETUNING_LR_FACTOR if model.trainable_scope == "all" else lr,
        "closed_form_class_count": data.output_size if data.get_task_type().has_class_labels else 0,
    }
