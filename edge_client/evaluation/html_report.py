"""The HTML report of an evaluation: one file that contains no script and loads no external resource."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from jinja2 import Environment, StrictUndefined

from edge_client.data.datasets import get_sample_name
from edge_client.evaluation import previews, summary
from edge_client.evaluation.evaluator import Evaluation
from fedbn.errors import FedbnError
from fedbn.modalities.image.drawing import draw_boxes
from fedbn.storage.atomic import atomic_write, write_private_file

_MAX_MATRIX_CLASSES = 40
_MAX_CONFUSION_COUNT = 20


def write_html_report(evaluation: Evaluation, path: Path) -> None:
    """Write the report to `path` with mode 0600, because it contains samples of the client's data."""
    dataset, matrix, mistakes = evaluation.samples.dataset, evaluation.confusion_matrix, evaluation.worst_mistakes
    data_path = evaluation.samples.data_path
    inputs = [dataset.get_batch(np.array([index]))[0][0][: mistake.input_length] for mistake, index in mistakes]
    inputs = [
        np.moveaxis(np.asarray(draw_boxes(pixels, mistake.boxes)), -1, 0) if mistake.boxes else pixels
        for pixels, (mistake, _) in zip(inputs, mistakes, strict=True)
    ]
    sample_previews = previews.build_previews(evaluation.model.task.data, inputs, data_path)
    path_prefix = f"{data_path.parent}/" if data_path else ""
    template_text = files(__package__).joinpath("template.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(template_text)
    html = template.render(
        title=summary.format_title(evaluation),
        sample_source=summary.format_sample_source(evaluation),
        metrics=summary.format_metrics(evaluation),
        warnings=summary.format_warnings(evaluation),
        format_percentage=summary.format_percentage,
        class_metrics=matrix.compute_class_metrics() if matrix else {},
        class_table=summary.format_class_table(evaluation),
        matrix_rows=matrix.get_rows() if matrix and len(matrix.classes) <= _MAX_MATRIX_CLASSES else [],
        confusions=matrix.get_top_misclassifications(_MAX_CONFUSION_COUNT) if matrix else [],
        mistakes=[
            (mistake, get_sample_name(dataset, index).removeprefix(path_prefix), preview)
            for (mistake, index), preview in zip(mistakes, sample_previews, strict=True)
        ],
        plot_size=f"{previews.PLOT_WIDTH} {previews.PLOT_HEIGHT}",
    )
    try:
        with atomic_write(path) as temporary_path:
            write_private_file(temporary_path, html.encode(errors="replace"))
    except OSError as error:
        raise FedbnError(f"cannot write {path}: {error.strerror}; pass another path to --report") from error
