"""Formats the decisions of `init` for the terminal."""

from coordinator.task_init.infer import Draft
from fedbn.formatting import format_truncated_list

_MAX_LISTED_NAMES = 30


def format_summary(draft: Draft) -> list[str]:
    """Return lines that state what `draft` contains, what it excludes, and how it was verified."""
    config = draft.config
    lines = [
        f"Task: {config.get_task_type().name}, on {config.kind} inputs of shape {list(config.input_shape)}, "
        f"with the model {draft.model_name}"
    ]
    if input_columns := config.features or ([config.text] if "text" in draft.inferred.table else []):
        lines.append(f"Inputs: {_format_names(input_columns)}")
    lines += [f"Unit of {name!r}: {unit}" for name, unit in config.units.items()]
    lines += [
        f"Categories of {name!r}, which every device receives: {', '.join(map(repr, values))}"
        for name, values in config.categories.items()
    ]
    if config.classes:
        lines.append(f"Classes: {_format_names(config.classes)}")
    lines += [f"Target: {name!r}, from about {low:g} to {high:g}" for name, (low, high) in config.ranges.items()]
    return [
        *lines,
        *draft.inferred.notes,
        f"Read {draft.verified_sample_count:,} samples with this task, as a device would.",
        *(f"Note: {warning}" for warning in draft.warnings),
    ]


def _format_names(names: list[str]) -> str:
    return format_truncated_list(list(map(repr, names)), _MAX_LISTED_NAMES)
