"""The [method] table of a task file."""

from typing import Literal

from pydantic import Field

from fedbn.config.base import ConfigSection


class MethodConfig(ConfigSection):
    name: str = "fedbn"

    # Valid for every method. None selects the default of the method or of `Hyperparameters`.
    local_head: bool = False
    proximal_mu: float | None = Field(None, ge=0)
    finetune_epochs: int = Field(0, ge=0, le=1000)
    recalibrate: bool | None = None
    server_momentum: float | None = Field(None, ge=0, lt=1)
    server_whitening: float | None = Field(None, ge=0, le=1)
    server_lr: float | None = Field(None, gt=0, le=10)

    # Valid only for the methods that list the key in `option_keys`.
    freeze_after: float = Field(0.5, gt=0, le=1)
    freeze_round: int | None = Field(None, ge=1)
    head_passes: int = Field(2, ge=1, le=100)
    keep: tuple[Literal["norm", "head", "body"], ...] = ("norm", "head")
    rule: Literal["median", "trimmed-mean"] = "median"
    nnm: bool = True
    faulty_share: float = Field(0.2, ge=0, lt=0.5)
    clipping: float = Field(0.64, ge=0)
