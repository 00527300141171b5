"""Runs each example script end to end: raw files, the installed commands and the predictions."""

from pathlib import Path

import numpy as np
import pytest

from edge_client.state.stored_model import read_stored_model
from export import Predictor
from fedbn.modalities.registry import create_decoder
from fedbn.model_factory import assemble_model
from fedbn.models.introspection import load_tensors
from tests.support.exports import run_pytorch
from tests.support.processes import Processes

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(name, work_directory):
    with Processes(work_directory) as processes:
        return processes.start("python", EXAMPLES_DIRECTORY / f"{name}.py", work_directory).assert_success(280)


@pytest.mark.parametrize(
    ("example", "client_id", "input_path", "expected_labels"),
    [
        ("cameras", "workshop", "new", ["bar", "disc", "ring"]),
        ("vibration", "pump", "new", ["bearing", "healthy", "imbalance"]),
        ("sounds", "boiler-room", "new", ["grinding", "healthy", "knocking"]),
        ("anomalies", "pump", "new", ["anomaly", "anomaly", "normal"]),
        ("detection", "belt", "new", ["nut", "washer"]),
        ("fraud", "leeds", "new.csv", ["honest", "fraud"]),
        ("reviews", "hotels", "new.txt", ["positive", "negative"]),
        ("keyboard", "commuter", "new.txt", ["much", "home"]),
    ],
)
def test_example_predicts_expected_labels_and_matches_pytorch(
    example, client_id, input_path, expected_labels, tmp_path
):
    prediction_lines = run_example(example, tmp_path).splitlines()[-len(expected_labels) :]
    assert [line.split("\t")[1] for line in prediction_lines] == expected_labels

    stored_model = read_stored_model(tmp_path / "state", client_id)
    model = assemble_model(stored_model.task).eval()
    load_tensors(model, stored_model.tensors)
    decoder = create_decoder(stored_model.task.data.model_dump())
    inputs = np.array([sample for _, sample in decoder.read_path(tmp_path / input_path)])
    actual = Predictor(tmp_path / f"{client_id}.onnx").logits(inputs)
    np.testing.assert_allclose(actual, run_pytorch(model, inputs), atol=1e-3)


def test_python_api_example_predicts_with_custom_module_and_dataset(tmp_path):
    assert "label='left'" in run_example("python_api", tmp_path)
