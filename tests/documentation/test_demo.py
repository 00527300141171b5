import re

import pytest

from edge_client.state.stored_model import read_stored_model
from tests.support.processes import Processes


def test_demo_prints_accuracy_of_each_client(tmp_path):
    with Processes(tmp_path) as processes:
        output = processes.start("fedbn-sim", "demo", "--rounds", "3", "--out", tmp_path / "demo").assert_success(280)
    rows = re.findall(r"(?m)^(\w+) +(?:real|derived): .*?([\d.]+) *$", output)
    assert len(rows) == 4
    for client_id, onnx_accuracy in rows:
        stored_accuracy = read_stored_model(tmp_path / "demo/state", client_id).metrics["accuracy"]
        assert float(onnx_accuracy) == pytest.approx(stored_accuracy, abs=0.2)
        assert stored_accuracy > 30


def test_demo_rejects_output_directory_with_unrelated_files(tmp_path):
    (tmp_path / "task.toml").write_text("user content")
    with Processes(tmp_path) as processes:
        assert "not the demo's" in processes.start("fedbn-sim", "demo", "--out", tmp_path).assert_failure()
    assert (tmp_path / "task.toml").read_text() == "user content"
