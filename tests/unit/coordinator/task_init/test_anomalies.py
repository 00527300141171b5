import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from coordinator.cli.init import init_command
from fedbn.task import load_task
from tests.support.data_loading import write_file

VALUES = np.random.default_rng(0).normal(size=(400, 2)).round(3)
ANOMALY_OPTIONS = ("--task-type", "anomaly_detection")


def run_init(path, *options):
    """Return the task, or the exception."""
    output = path.parent / "task.toml"
    output.unlink(missing_ok=True)
    result = CliRunner().invoke(init_command, ["--data", str(path), "-o", str(output), *options])
    return result.output if result.exit_code else load_task(output)


def write_rows(directory, header, format_row):
    rows = (format_row(index, f"{a},{b}") for index, (a, b) in enumerate(VALUES))
    return write_file(directory / "data.csv", "\n".join([header, *rows]))


def test_recording_gets_overlapping_windows_and_no_label_columns_as_inputs(tmp_path):
    path = write_rows(tmp_path, "time,a,b,anomaly,changepoint", lambda index, cells: f"{index / 10},{cells},0,0")
    data = run_init(path, *ANOMALY_OPTIONS).data
    assert (data.features, data.label, data.shape, data.stride) == (["a", "b"], "anomaly", [2, 32], 8)
    assert data.test_fraction == 0


def test_rows_without_clock_or_label_are_a_table(tmp_path):
    path = write_rows(tmp_path, "a,b", lambda index, cells: cells)
    assert "--task-type anomaly_detection" in run_init(path)
    task = run_init(path, *ANOMALY_OPTIONS)
    assert (task.data.features, task.model.name) == (["a", "b"], "autoencoder-table")


def test_unknown_labels_need_normal_option(tmp_path):
    path = write_rows(tmp_path, "a,b,state", lambda index, cells: f"{cells},{'running' if index % 20 else 'jam'}")
    assert "('jam', 'running'): pass one to --normal" in run_init(path, *ANOMALY_OPTIONS, "--label", "state")
    assert "pass one to --normal" in run_init(path, "--label", "state", "--normal", "runing")
    data = run_init(path, "--label", "state", "--normal", "running").data
    assert (data.task_type, data.normal_labels, data.test_fraction) == ("anomaly_detection", ["running"], 0.2)


def test_array_file_needs_no_targets(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=VALUES.reshape(10, 2, 40))
    assert run_init(tmp_path / "a.npz", *ANOMALY_OPTIONS).data.shape == [2, 40]


@pytest.mark.parametrize(("side", "expected_side"), [(28, 128), (500, 224)])
def test_only_training_directory_of_images_is_normal(side, expected_side, tmp_path):
    for directory in ("train/free", "test/free", "test/crack", "ground_truth/crack"):
        (tmp_path / "data" / directory).mkdir(parents=True)
        Image.new("L", (side, side)).save(tmp_path / "data" / directory / "a.png")
    task = run_init(tmp_path / "data", *ANOMALY_OPTIONS)
    assert (task.data.normal_labels, task.data.shape) == (["free"], [1, expected_side, expected_side])
    assert task.model.pretrained and task.model.trainable == "head"
