"""Renders a draft as a commented task file."""

import json
import textwrap
from typing import Any

from coordinator.task_init.infer import Draft
from fedbn.modalities.registry import MODALITIES
from fedbn.models.registry import list_models
from fedbn.task import parse_task

_MAX_LINE_LENGTH = 116
_KEY_COMMENTS = {
    "kind": f"one of {', '.join(MODALITIES)}",
    "task_type": "what the model predicts",
    "label": "the column that contains the class",
    "classes": "the classes of all devices: add any that the sample lacks",
    "normal_labels": "every other label is an anomaly; labels are used only for reporting",
    "false_alarm_rate": "the fraction of normal samples above each device's threshold",
    "stride": "the rows from one window to the next",
    "test_fraction": "the fraction held out for reporting, if the data defines no split",
    "targets": "the numbers to predict",
    "ranges": "the approximate range of each target; it sets the scale and does not clip values",
    "text": "the column that contains the text",
    "features": "the input columns; their order in a file does not matter",
    "categories": "the values of each categorical column: add any that the sample lacks",
    "vocabulary": "the words that the model can predict",
    "first_class_index": "the label of the first class, in data whose labels are indices",
    "units": "the unit in the cells of each column; a cell with another unit is refused",
    "sample_rate": "in Hz; recordings are resampled to this",
    "pretrained": "the initial weights: a Hugging Face name or a file",
    "trainable": "head, tail or all",
}
_SHAPE_COMMENTS = {
    "image": "channels, height, width; images are resized to this",
    "series": "channels, readings per window",
    "text": "words per text; longer texts are truncated",
    "audio": "samples per window",
}
_TASK_TEMPLATE = """\
# Every device of the run receives this task. Review it before you serve it.
name = {name}  # the run name; devices select it with --run

[data]
{notes}{data}
# test_fraction = 0.2  # held out for reporting if a directory or a CSV file defines no split

[model]
{model}

[method]
name = "fedbn"  # BatchNorm stays on each device; `fedbn-sim compare` evaluates the other methods on your data

[rounds]
count = {rounds.count}
min_clients = {rounds.min_clients}  # the minimum number of devices in a round

[wire]
codec = "compact"  # or "lossless"

# [train] accepts epochs, batch_size, lr and other keys. The defaults depend on data.kind.
"""


def render_task(draft: Draft, run_name: str) -> str:
    """Validate `draft`, and return the TOML text of a task named `run_name`."""
    table, other_tables = draft.inferred.table, draft.inferred.other_tables
    task = parse_task({"name": run_name, "data": table, "model": {"name": draft.model_name}} | other_tables)
    other_models = [name for name in list_models(task.data) if name != draft.model_name]
    comments = _KEY_COMMENTS | {
        "shape": _SHAPE_COMMENTS.get(task.data.kind, ""),
        "name": "or " + ", ".join([*other_models, 'your own "net.py:build"']),
    }
    return _TASK_TEMPLATE.format(
        name=_format_toml(run_name),
        notes="".join(f"# {note}\n" for note in draft.inferred.notes),
        data=_format_table({"kind": task.data.kind} | table, comments),
        model=_format_table({"name": draft.model_name} | other_tables.get("model", {}), comments),
        rounds=task.rounds,
    )


def _format_table(table: dict[str, Any], comments: dict[str, str]) -> str:
    lines = []
    for key, value in table.items():
        if isinstance(value, dict):
            lines.append(f"# {comments[key]}")
            lines += [f"{key}.{_format_toml(subkey)} = {_format_toml(item)}" for subkey, item in value.items()]
        else:
            lines.append(f"{key} = {_format_toml(value)}  # {comments[key]}")
    return "\n".join(lines)


def _format_toml(value: Any) -> str:
    # JSON strings, numbers and arrays are valid TOML, except that TOML requires DEL to be escaped.
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    if not isinstance(value, list) or len(text) < _MAX_LINE_LENGTH / 2:
        return text
    # JSON cannot contain a raw NUL, so NUL is a safe placeholder for the spaces at which a line must not break.
    items = " ".join(_format_toml(item).replace(" ", "\0") + "," for item in value)
    lines = textwrap.wrap(items, _MAX_LINE_LENGTH, break_long_words=False, break_on_hyphens=False)
    return "[\n" + "".join(f"    {line}\n" for line in lines).replace("\0", " ") + "]"
