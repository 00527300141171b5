"""Evaluation of a client's model through its exported ONNX file."""

from pathlib import Path

import numpy as np

from edge_client.data.datasets import BatchDataset
from export import Predictor, export_model


def measure_onnx_accuracy(client_id: str, dataset: BatchDataset, *, state_dir: Path, output_directory: Path) -> float:
    """Export the client's model to `ID.onnx` in `output_directory`, and return its accuracy on `dataset` in percent."""
    export_result = export_model(client_id, output_directory / f"{client_id}.onnx", state_dir=state_dir)
    inputs, labels = dataset.get_batch(np.arange(len(dataset)))
    return 100 * float(np.mean(Predictor(export_result.path).logits(inputs).argmax(axis=1) == labels))
