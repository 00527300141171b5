"""The [train] table of a task file."""

from typing import Literal

from pydantic import Field

from fedbn.config.base import ConfigSection


class TrainConfig(ConfigSection):
    """A key that is None takes its default from `resolve_hyperparameters`."""

    epochs: int | None = Field(None, ge=1, le=10_000)
    min_steps: int | None = Field(None, ge=1, le=1_000_000)
    max_steps: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)
    optimizer: Literal["sgd", "adam"] | None = None
    lr: float | None = Field(None, gt=0)
    norm_lr_scale: float | None = Field(None, gt=0)
    head_lr_scale: float | None = Field(None, gt=0)
    momentum: float | None = Field(None, ge=0, lt=1)
    weight_decay: float | None = Field(None, ge=0)
    schedule: Literal["cosine", "constant"] | None = None
    clip_norm: float | None = Field(None, ge=0)
    label_smoothing: float | None = Field(None, ge=0, lt=1)
    balance: float | None = Field(None, ge=0, le=1)
    augment: tuple[str, ...] | None = None
    refit: float | None = Field(None, ge=0, le=2)  # has no effect; task files and stored runs contain the key
    validation_fraction: float | None = Field(None, ge=0, le=0.5)
    precision: Literal["profile", "fp32", "mixed"] | None = None
