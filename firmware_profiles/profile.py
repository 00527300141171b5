"""The schema of a board profile: resource limits, training and inference settings, and temperature thresholds."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from fedbn.config.base import ConfigSection
from firmware_profiles.resources import get_usable_thread_count

GENERIC_PROFILE_NAME = "generic"
_FIRST_OPSET_BY_IR_VERSION = {8: 15, 9: 19}

_Celsius = Annotated[float, Field(strict=True, ge=20, le=120)]


class ProfileConfig(ConfigSection):
    """The keys of a profile file, after merging with the built-in profile that it extends."""

    extends: str = GENERIC_PROFILE_NAME
    cpu: Literal["host", "x86_64", "aarch64", "aarch64-dotprod"]
    """The instruction set that int8 files are quantized for. "host" is that of the exporting machine."""
    max_threads: Annotated[int, Field(strict=True, ge=1, le=1024)] | None = None
    memory_budget_mib: Annotated[int, Field(strict=True, ge=1, le=1 << 24)] | None = None
    """The memory limit of the whole training process. Available system memory is a second limit."""
    training_device: Literal["auto", "cpu", "cuda"]
    """Both "auto" and "cuda" fall back to the CPU; with "cuda", the fallback logs a warning."""
    training_precision: Literal["auto", "fp32", "fp16", "bf16"]
    providers: tuple[Annotated[str, Field(pattern=r"^\w+ExecutionProvider$")], ...]
    """onnxruntime execution providers in priority order. Unavailable providers are skipped."""
    opset: Annotated[int, Field(strict=True, ge=13, le=20)]
    ir_version: Annotated[int, Field(strict=True, ge=7, le=14)]
    thermal_zones: tuple[Annotated[str, Field(min_length=1)], ...]
    """The sysfs `type` of each zone to monitor. Other zones are never read, because some reads hang on an Orin."""
    pause_at_c: _Celsius
    resume_at_c: _Celsius

    @model_validator(mode="after")
    def _validate_consistency(self) -> "ProfileConfig":
        errors = []
        if self.resume_at_c >= self.pause_at_c:
            errors.append(f"resume_at_c ({self.resume_at_c:g}) must be below pause_at_c ({self.pause_at_c:g})")
        min_ir_version = max(
            (ir_version for ir_version, opset in _FIRST_OPSET_BY_IR_VERSION.items() if self.opset >= opset), default=0
        )
        if self.ir_version < min_ir_version:
            errors.append(f"opset {self.opset} needs ir_version {min_ir_version} or higher, got {self.ir_version}")
        if errors:
            raise ValueError("; ".join(errors))
        return self


class Profile(ProfileConfig):
    """A validated profile. `name` is the built-in name or the file's stem, and is not a key of the file."""

    name: str

    @property
    def thread_count(self) -> int:
        return get_usable_thread_count(self.max_threads)
