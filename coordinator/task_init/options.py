"""The options of `init`, and the result of inferring a task from a sample."""

from dataclasses import dataclass, field
from typing import Any

from fedbn.errors import FedbnError
from fedbn.task_types.registry import get_task_type_class

ANOMALY_REMEDY = "or pass --task-type anomaly_detection if the data is all normal"


@dataclass(frozen=True)
class InitOptions:
    """The decisions that the user made on the command line. An empty value is inferred from the data."""

    modality: str | None = None
    task_type: str | None = None
    label: str | None = None
    target: str | None = None
    text: str | None = None
    window: int | None = None
    header_line: int | None = None
    class_level: int | None = None
    included_columns: tuple[str, ...] = ()
    excluded_columns: tuple[str, ...] = ()
    categorical_columns: tuple[str, ...] = ()
    normal_labels: tuple[str, ...] = ()


def parse_options(
    kind: str | None,
    task_type: str | None,
    include: tuple[str, ...],
    exclude: tuple[str, ...],
    categorical: tuple[str, ...],
    normal: tuple[str, ...] = (),
    **other_options: Any,
) -> InitOptions:
    """Return the command's options, with the modality and the task type that they imply.

    Raises:
        FedbnError: Two options imply different modalities or task types.
    """
    is_next_word = kind == "next-word"
    task_type = task_type and get_task_type_class(task_type.replace("-", "_")).name
    is_label_optional = bool(normal) or task_type == "anomaly_detection"
    task_type = _select_implied_value(
        {
            "--task-type": task_type,
            "--normal": "anomaly_detection" if normal else None,
            "--label": None if is_label_optional else other_options["label"] and "classification",
            "--target": other_options["target"] and "regression",
            "--kind": "next_word" if is_next_word else None,
        }
    )
    modality = _select_implied_value(
        {
            "--kind": "text" if is_next_word else kind,
            "--task-type": "text" if task_type == "next_word" else None,
            "--text": other_options["text"] and "text",
            "--window": other_options["window"] and "series",
        }
    )
    return InitOptions(
        modality,
        task_type,
        included_columns=include,
        excluded_columns=exclude,
        categorical_columns=categorical,
        normal_labels=normal,
        **other_options,
    )


def _select_implied_value(values_by_option: dict[str, str | None]) -> str | None:
    options_by_value = {value: name for name, value in values_by_option.items() if value}
    if len(options_by_value) > 1:
        choices = " or ".join(f"{name} for {value}" for value, name in options_by_value.items())
        raise FedbnError(f"pass {choices}, not both")
    return next(iter(options_by_value), None)


@dataclass
class InferredDataConfig:
    """An inferred [data] `table`.

    `notes` state the decisions that the user should verify. They are also written to the task file, so they contain
    no paths. `other_tables` holds those keys of the task's other tables that depend on the sample.
    """

    table: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    other_tables: dict[str, dict[str, Any]] = field(default_factory=dict)
