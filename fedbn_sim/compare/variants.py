"""Parsing of `--methods`: a method name with optional task overrides, as in `fedavg+norm=layer+lr=0.02`."""

import json
from dataclasses import dataclass
from typing import Any

from fedbn.config.method import MethodConfig
from fedbn.config.train import TrainConfig
from fedbn.errors import FedbnError, suggest_choice
from fedbn.methods.registry import METHODS
from fedbn.task import Task, parse_task

CENTRALIZED = "centralised"
_OVERRIDE_PATHS = {
    **{key: ("method", key) for key in MethodConfig.model_fields if key != "name"},
    **{key: ("train", key) for key in TrainConfig.model_fields},
    "norm": ("model", "norm"),
    "trainable": ("model", "trainable"),
    "codec": ("wire", "codec"),
    "secure_aggregation": ("privacy", "secure_aggregation"),
    "rounds": ("rounds", "count"),
}
_LIST_VALUED_KEYS = ("augment", "keep")


@dataclass(frozen=True)
class MethodVariant:
    """One item of `--methods`. A centralized variant trains a single model on the rows of all clients."""

    label: str
    task: Task
    is_centralized: bool = False


def parse_variants(text: str, task: Task) -> list[MethodVariant]:
    """Return one variant of `task` for each distinct comma-separated label in `text`."""
    labels = dict.fromkeys(label.strip() for label in text.split(",") if label.strip())
    if not labels:
        raise FedbnError(f"--methods is empty: choose from {', '.join(METHODS)} and {CENTRALIZED}")
    return [_parse_variant(label, task) for label in labels]


def _parse_variant(label: str, task: Task) -> MethodVariant:
    method_name, *overrides = label.split("+")
    valid_names = [*METHODS, CENTRALIZED]
    if method_name not in valid_names:
        raise FedbnError(f"--methods: unknown method {method_name!r}, {suggest_choice(method_name, valid_names)}")
    tables = task.model_dump(exclude_unset=True)
    # The task's [method] options are specific to its own method, and would bias the other variants.
    if method_name != task.method.name:
        tables["method"] = {"name": "local" if method_name == CENTRALIZED else method_name}
    for override in overrides:
        option, separator, value = override.partition("=")
        if option not in _OVERRIDE_PATHS:
            suggestion = suggest_choice(option, _OVERRIDE_PATHS)
            raise FedbnError(f"--methods: unknown option {option!r} in {label!r}, {suggestion}")
        table_name, key = _OVERRIDE_PATHS[option]
        tables.setdefault(table_name, {})[key] = _parse_value(key, value) if separator else True
    return MethodVariant(label, parse_task(tables, f"--methods {label}"), method_name == CENTRALIZED)


def _parse_value(key: str, text: str) -> Any:
    """Parse `text` as a slash-separated list if `key` takes a list, otherwise as JSON or, failing that, a string."""
    if key in _LIST_VALUED_KEYS:
        return [item for item in text.split("/") if item]
    try:
        return json.loads(text)
    except ValueError:
        return text
