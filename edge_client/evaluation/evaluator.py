"""Runs a stored model on labeled samples."""

import heapq
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_client.data.datasets import hash_sample
from edge_client.evaluation.confusion import ConfusionMatrix
from edge_client.evaluation.mistakes import Mistake, find_mistake
from edge_client.evaluation.samples import EvaluationSamples, select_samples
from edge_client.state.model_versions import ModelVersions
from edge_client.state.stored_model import StoredModel
from fedbn.errors import FedbnError

MAX_MISTAKE_COUNT = 24
_BATCH_SIZE = 16


@dataclass(frozen=True)
class Evaluation:
    model: StoredModel
    samples: EvaluationSamples
    metrics: dict[str, float]
    confusion_matrix: ConfusionMatrix | None
    """None unless the task has class labels."""
    worst_mistakes: list[tuple[Mistake, int]]
    """Each with its index in `samples.dataset`, worst first."""
    trained_sample_count: int
    """The number of the samples that the model is known to have been trained on."""
    class_metrics: dict[str, dict[str, float]]
    """The result of `MetricAccumulator.compute_class_metrics`, by class name."""


def evaluate_stored_model(
    versions: ModelVersions,
    *,
    run: str | None = None,
    version_number: int | None = None,
    data_path: Path | None = None,
    model_source: str | None = None,
) -> Evaluation:
    """Evaluate the model that `versions.read_model` selects. `data_path` and `model_source` default to its own."""
    model = versions.read_model(run, version_number)
    held_out_data = versions.read_held_out_data(model.version_number)
    samples = select_samples(model, data_path, held_out_data)

    # Imported late, so that an invalid version or data path fails before the slow import of torch.
    import torch

    from fedbn.model_factory import restore_model
    from fedbn.models.introspection import get_custom_metric

    module = restore_model(model.task, model_source or model.sources.model, model.tensors, model.reference)
    config, dataset = model.task.data, samples.dataset
    task_type = config.get_task_type()
    metrics = task_type.create_metrics(get_custom_metric(module))
    confusion_matrix = ConfusionMatrix(task_type.output_names) if task_type.has_class_labels else None
    worst_mistakes: list[tuple[Mistake, int]] = []
    input_hashes = np.empty(len(dataset), np.uint64)
    for start in range(0, len(dataset), _BATCH_SIZE):
        raw_inputs, targets = dataset.get_batch(np.arange(start, min(start + _BATCH_SIZE, len(dataset))))
        assert targets is not None
        inputs = np.array(raw_inputs, config.input_dtype, order="C")
        with torch.no_grad():
            outputs = module(torch.tensor(inputs)).float()
        if not outputs.isfinite().all():
            raise FedbnError("the model's outputs are not finite, so training diverged: evaluate another version")
        metrics.update(outputs, torch.tensor(targets))
        logits = outputs.numpy()
        if confusion_matrix:
            confusion_matrix.update(targets, task_type.get_predictions(inputs, logits))
        for row, raw_input in enumerate(raw_inputs):
            input_hashes[start + row] = hash_sample(raw_input, None)
            if mistake := find_mistake(task_type, inputs[[row]], logits[[row]], targets[[row]]):
                worst_mistakes.append((mistake, start + row))
        worst_mistakes = heapq.nlargest(MAX_MISTAKE_COUNT, worst_mistakes)
    trained_sample_count = len(dataset) if samples.split_name == "training" else 0
    if held_out_data:
        trained_sample_count = int(np.isin(input_hashes, held_out_data.training_hashes).sum())
    class_metrics = {task_type.output_names[index]: row for index, row in metrics.compute_class_metrics().items()}
    return Evaluation(
        model, samples, metrics.compute(), confusion_matrix, worst_mistakes, trained_sample_count, class_metrics
    )
