"""The registry of task types."""

from fedbn.errors import FedbnError, suggest_choice
from fedbn.task_types.anomaly_detection import AnomalyDetection
from fedbn.task_types.base import DataTable, TaskType
from fedbn.task_types.classification import Classification
from fedbn.task_types.next_word import NextWord
from fedbn.task_types.object_detection.task_type import ObjectDetection
from fedbn.task_types.regression import Regression

# Without `data.task_type`, the first entry whose `output_key` is set applies. Add new entries at the end.
TASK_TYPES: dict[str, type[TaskType]] = {
    Classification.name: Classification,
    Regression.name: Regression,
    NextWord.name: NextWord,
    ObjectDetection.name: ObjectDetection,
    AnomalyDetection.name: AnomalyDetection,
}


def get_task_type_class(name: str) -> type[TaskType]:
    """Return the task type registered as `name`, or raise `FedbnError`."""
    if name not in TASK_TYPES:
        raise FedbnError(f"{name!r} is not a known task type, {suggest_choice(name, TASK_TYPES)}")
    return TASK_TYPES[name]


def create_task_type(table: DataTable) -> TaskType:
    """Return the task type that `table` selects with `task_type`, or else implies with its output key.

    Raises:
        FedbnError: The task type is unknown, or its output key is not the only one set in `table`.
    """
    implied_types: dict[str, type[TaskType]] = {}
    for task_type in TASK_TYPES.values():
        implied_types.setdefault(task_type.output_key, task_type)
    del implied_types[""]
    provided_keys = [key for key in implied_types if table.get(key)]
    name = table.get("task_type")
    if name is not None and not (task_type := get_task_type_class(name)).output_key:
        if provided_keys:
            raise FedbnError(f"task_type {name!r} takes no {provided_keys[0]}: remove one of the two keys")
        return task_type(table)
    if len(provided_keys) != 1:
        choices = ", ".join(f"{key} (for {task_type.name})" for key, task_type in implied_types.items())
        raise FedbnError(f"set exactly one of {choices}")
    (output_key,) = provided_keys
    task_type = implied_types[output_key] if name is None else get_task_type_class(name)
    if task_type.output_key != output_key:
        raise FedbnError(f"task_type {name!r} requires {task_type.output_key}, not {output_key}: change one of them")
    return task_type(table)
