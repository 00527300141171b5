"""Formats an `Evaluation` as a JSON record or as lines of text."""

import re
from typing import Any

from edge_client.evaluation.evaluator import Evaluation
from edge_client.monitoring.table import format_table
from fedbn.formatting import escape_control_characters, format_truncated_list

MAX_JSON_MATRIX_CLASSES = 2000
_MAX_TEXT_MATRIX_CLASSES = 20
_MAX_LISTED_NAMES = 10
_PERCENT_METRICS = ("accuracy", "balanced_accuracy", "ap50", "ap50_95")


def build_json_record(evaluation: Evaluation) -> dict[str, Any]:
    model, matrix = evaluation.model, evaluation.confusion_matrix
    record: dict[str, Any] = {
        "client_id": model.client_id,
        "version": model.version_number,
        "run": model.task.name,
        "round": model.round_number,
        "split": evaluation.samples.split_name,
        "samples": len(evaluation.samples.dataset),
        "trained_samples": evaluation.trained_sample_count,
        **evaluation.metrics,
    }
    if matrix:
        record["classes"] = matrix.classes
        record["per_class"] = {name: metrics._asdict() for name, metrics in matrix.compute_class_metrics().items()}
        record["confusion_matrix"] = matrix.get_rows() if len(matrix.classes) <= MAX_JSON_MATRIX_CLASSES else None
    if evaluation.class_metrics:
        record["per_class"] = evaluation.class_metrics
    return record


def format_title(evaluation: Evaluation) -> str:
    model = evaluation.model
    version = f"version {model.version_number}" if model.is_finished else "unfinished model"
    return f"{model.client_id}, {version} (run {model.task.name}, round {model.round_number})"


def format_sample_source(evaluation: Evaluation) -> str:
    samples = evaluation.samples
    split = "" if samples.split_name == "all" else f" {samples.split_name}"
    source = f"of {samples.data_path}" if samples.data_path else "saved with this version"
    return f"{len(samples.dataset):,}{split} samples {source}"


def format_metrics(evaluation: Evaluation) -> dict[str, str]:
    return {re.sub(r"_(?!\d)", " ", name): _format_metric(name, value) for name, value in evaluation.metrics.items()}


def format_class_table(evaluation: Evaluation) -> list[list[str]]:
    """Return a header and a row for each entry of `evaluation.class_metrics`, or nothing if it is empty."""
    rows = evaluation.class_metrics
    header = [["class", *next(iter(rows.values()))]] if rows else []
    return header + [[name, *map(_format_metric, row, row.values())] for name, row in rows.items()]


def _format_metric(name: str, value: float) -> str:
    return (
        format_percentage(value) if name in _PERCENT_METRICS else f"{value:{',' if isinstance(value, int) else '.4g'}}"
    )


def format_percentage(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} %"


def format_warnings(evaluation: Evaluation) -> list[str]:
    warnings = []
    if trained_count := evaluation.trained_sample_count:
        warnings.append(f"The model was trained on {trained_count:,} of these samples, so the metrics are optimistic.")
    class_metrics = evaluation.confusion_matrix.compute_class_metrics() if evaluation.confusion_matrix else {}
    absent_classes = [name for name, metrics in class_metrics.items() if not metrics.support]
    if evaluation.class_metrics:
        absent_classes = [name for name in evaluation.model.task.data.classes if name not in evaluation.class_metrics]
    if absent_classes:
        class_list = format_truncated_list(absent_classes, _MAX_LISTED_NAMES)
        warnings.append(f"The metrics omit the classes with no sample: {class_list}.")
    return warnings


def format_text_lines(evaluation: Evaluation) -> list[str]:
    lines = [
        f"{format_title(evaluation)}, on {format_sample_source(evaluation)}",
        ", ".join(f"{name} {value}" for name, value in format_metrics(evaluation).items()),
        *format_warnings(evaluation),
    ]
    if class_table := format_class_table(evaluation):
        lines += ["", *format_table(class_table)]
    if matrix := evaluation.confusion_matrix:
        rows = [
            [name, format_percentage(metrics.precision), format_percentage(metrics.recall), metrics.support]
            for name, metrics in matrix.compute_class_metrics().items()
        ]
        lines += ["", *format_table([["class", "precision", "recall", "samples"], *rows]), ""]
        if len(matrix.classes) <= _MAX_TEXT_MATRIX_CLASSES:
            named_rows = [[name, *row] for name, row in zip(matrix.classes, matrix.get_rows(), strict=True)]
            lines += format_table([["true \\ predicted", *matrix.classes], *named_rows])
        else:
            lines += format_table(
                [["true", "predicted", "samples"], *matrix.get_top_misclassifications(_MAX_LISTED_NAMES)]
            )
    return [escape_control_characters(line) for line in lines]
