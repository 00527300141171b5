"""Loading and validation of TOML configuration files."""

import re
import sys
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from fedbn.errors import FedbnError, suggest_choice

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ConfigT = TypeVar("ConfigT", bound=BaseModel)


class ConfigSection(BaseModel):
    """An immutable TOML table that rejects unknown keys, non-finite numbers and booleans used as numbers."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            valid_keys = cls.model_fields
            messages = [
                f"unknown key '{key}', {suggest_choice(key, valid_keys)}" for key in table if key not in valid_keys
            ]
            if messages:
                raise ValueError("; ".join(messages))
        return table

    @field_validator("*", mode="before")
    @classmethod
    def _reject_unexpected_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        expected_type = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (expected_type, *get_args(expected_type)):
            raise ValueError(f"expected a non-boolean value, not {str(value).lower()}")
        return value


def load_toml(path: Path, description: str, max_bytes: int) -> dict[str, Any]:
    """Parse the TOML file at `path`, which error messages call `description`.

    Raises `FedbnError` if the file is unreadable, larger than `max_bytes`, not UTF-8 or not valid TOML.
    """
    try:
        if path.stat().st_size > max_bytes:
            raise FedbnError(f"{path} exceeds the limit of {max_bytes / 2**20:g} MiB for a {description}")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FedbnError(f"cannot read the {description} {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise FedbnError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FedbnError(f"{path} is not valid TOML: {error}") from error


def validate_config(model_type: type[ConfigT], table: dict[str, Any], source: str) -> ConfigT:
    """Return `table` as a `model_type`, or raise a `FedbnError` that names `source` and each invalid key."""
    try:
        return model_type.model_validate(table)
    except ValidationError as error:
        raise FedbnError(f"{source}: {format_validation_error(error)}") from error


def format_validation_error(error: ValidationError) -> str:
    """Return one line with the dotted key and the cause of each failure in `error`."""
    return "; ".join(map(_format_error_details, error.errors()))


def _format_error_details(details: ErrorDetails) -> str:
    key = ".".join(map(str, details["loc"]))
    if details["type"] == "missing":
        return f"{key} is missing"
    if details["type"] == "value_error":
        cause = str(details["ctx"]["error"])
    elif details["type"] == "literal_error":
        valid_values = re.findall(r"'([^']*)'", details["ctx"]["expected"])
        cause = f"{details['input']!r} is not known, {suggest_choice(str(details['input']), valid_values)}"
    else:
        cause = f"{details['msg'].replace('Input should be', 'expected')}, not {details['input']!r:.60}"
    return f"{key}: {cause}" if key else cause
