"""The [model] table of a task file."""

import re
from typing import Literal

from pydantic import Field, field_validator

from fedbn.config.base import ConfigSection

Norm = Literal["batch", "layer", "group", "instance", "none"]
Trainable = Literal["head", "tail", "all"]
TIMM_PREFIX = "timm/"
CUSTOM_REFERENCE = re.compile(r"(?P<file>.+\.py):(?P<function>\w+)")


class ModelConfig(ConfigSection):
    """`name` is a built-in model, timm/NAME, FILE.py:FUNCTION, or "custom" if each process is given the model."""

    name: str
    norm: Norm = "batch"
    pretrained: str | None = Field(None, min_length=1)
    trainable: Trainable | None = None

    @property
    def trainable_scope(self) -> Trainable:
        """The value of `trainable`, or its default."""
        return self.trainable or ("tail" if self.pretrained else "all")

    @property
    def is_transfer_learning(self) -> bool:
        """Whether the task uses the recipe for pretrained models. `--init` alone does not select it."""
        return self.pretrained is not None or self.trainable_scope != "all"

    @property
    def is_custom(self) -> bool:
        return self.name == "custom" or CUSTOM_REFERENCE.fullmatch(self.name) is not None

    @field_validator("name")
    @classmethod
    def _validate_reference(cls, name: str) -> str:
        if (".py" in name or ":" in name) and not CUSTOM_REFERENCE.fullmatch(name):
            raise ValueError(f"expected FILE.py:FUNCTION, such as 'net.py:build', not {name!r}")
        return name
