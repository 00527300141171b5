"""Selects the labeled samples on which to evaluate a stored model."""

from dataclasses import dataclass
from pathlib import Path

from edge_client.data.datasets import ArrayDataset, BatchDataset
from edge_client.data.held_out import HeldOutData
from edge_client.data.load import load_data
from edge_client.state.stored_model import StoredModel
from fedbn.errors import FedbnError


@dataclass(frozen=True)
class EvaluationSamples:
    dataset: BatchDataset
    split_name: str
    """One of "test", "validation", "training" and "all"."""
    data_path: Path | None
    """None for the samples that were saved with the model's version."""


def select_samples(model: StoredModel, data_path: Path | None, held_out_data: HeldOutData | None) -> EvaluationSamples:
    """Return the test split of the model's own data, or all of another `data_path` unless it defines a test split.

    If the model's own data is not available as files, returns the samples in `held_out_data`.
    """
    config = model.task.data
    if data_path is not None and data_path.resolve() != model.data_path:
        data, fallback_name = load_data(config.model_copy(update={"test_fraction": 0.0}), data_path), "all"
    elif (data_path := model.data_path) and data_path.exists():
        data, fallback_name = load_data(config, data_path), "training"
    elif held_out_data and held_out_data.splits:
        split_name, samples = list(held_out_data.splits.items())[-1]
        return EvaluationSamples(ArrayDataset(samples.inputs, samples.targets), split_name, None)
    else:
        reason = f"is no longer at {data_path}" if data_path else "was not loaded from a file"
        raise FedbnError(f"the data of '{model.client_id}' {reason}: pass --data PATH")
    if data.test:
        return EvaluationSamples(data.test, "test", data_path)
    if not data.train.is_labeled:
        raise FedbnError(f"{data_path} has no labels to evaluate against: pass labeled samples as --data PATH")
    return EvaluationSamples(data.train, fallback_name, data_path)
