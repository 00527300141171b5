"""Trains, evaluates, exports and compares anomaly detectors, under secure aggregation."""

import json

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

from edge_client.cli.evaluate import evaluate_command
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from export import Predictor, export_model
from fedbn.errors import FedbnError
from fedbn.model_factory import build_model
from fedbn.task import parse_task
from fedbn_sim.compare.cli import compare_command
from fedbn_sim.simulator import run_simulation
from tests.support.tasks import write_task


def make_tones(rng, is_faulty, length):
    steps = np.arange(length) + rng.uniform(0, 99, (len(is_faulty), 1))
    return 0.2 * np.sin(0.3 * steps) + 0.2 * is_faulty[:, None] * np.sin(2 * steps) + rng.normal(0, 0.05, steps.shape)


def make_rows(rng, is_faulty):
    """In a faulty row each value is typical, but the two columns no longer agree."""
    load = np.where(is_faulty, rng.choice([-1.2, 1.2], len(is_faulty)), rng.normal(size=len(is_faulty)))
    return np.c_[50 + 5 * load, 900 + 30 * np.where(is_faulty, -load, load) + rng.normal(0, 3, len(load))]


def make_surfaces(rng, is_faulty):
    images = rng.normal(128, 10, (len(is_faulty), 1, 48, 72))
    images[is_faulty, :, 20:30, 30:40] = 255
    return images


CASES = {
    "series": ({"shape": [1, 128]}, "autoencoder-series", lambda *arguments: make_tones(*arguments, 128)[:, None]),
    "audio": (
        {"shape": [2000], "sample_rate": 8000},
        "autoencoder-audio",
        lambda *arguments: make_tones(*arguments, 2000),
    ),
    "table": ({"features": ["a", "b"]}, "autoencoder-table", make_rows),
    "image": ({"shape": [1, 48, 72]}, "resnet18", make_surfaces),
}


def make_task(kind, **overrides):
    table, model_name, _ = CASES[kind]
    data = {"kind": kind, "task_type": "anomaly_detection", **table}
    tables = {"data": data, "model": {"name": model_name}, "rounds": {"count": 2}}
    return parse_task(tables).with_overrides(**overrides)


def make_splits(kind, seed, train_count=200, test_count=200, contamination=0.0):
    """The training samples have no labels. Every fourth test sample is faulty."""
    rng = np.random.default_rng(seed)
    train_faults, test_faults = rng.random(train_count) < contamination, np.arange(test_count) % 4 == 0
    train, test = (CASES[kind][2](rng, faults).astype(np.float32) for faults in (train_faults, test_faults))
    return DatasetSplits(ArrayDataset(train, np.zeros(train_count, int)), ArrayDataset(test, test_faults.astype(int)))


def write_splits(path, splits):
    np.savez(path, x_train=splits.train.inputs, x_test=splits.test.inputs, y_test=splits.test.targets)
    return path


@pytest.mark.parametrize("kind", CASES)
def test_exported_detector_flags_faults_and_matches_training_metrics(kind, tmp_path):
    task, counts = make_task(kind), {}
    if kind == "image":
        # A frozen random backbone, which needs no download.
        classifier_task = parse_task(
            {"data": {"kind": kind, "shape": [1, 48, 72], "classes": [0, 1]}, "model": task.model}
        )
        torch.save(build_model(classifier_task).state_dict(), tmp_path / "backbone.pt")
        task = make_task(kind, model={"pretrained": str(tmp_path / "backbone.pt"), "trainable": "head"})
        counts = {"train_count": 40, "test_count": 24}
    data = {"a": make_splits(kind, 0, **counts), "b": make_splits(kind, 1, **counts)}
    metrics = run_simulation(task, data, state_dir=tmp_path).metrics["a"]
    assert metrics["auroc"] > 0.98 and metrics["detection_rate"] > 0.9 and metrics["false_alarm_rate"] < 0.1

    predictor = Predictor(export_model("a", tmp_path / "a.onnx", state_dir=tmp_path, profile="jetson-nano").path)
    records = [
        predictor.predict(np.squeeze(sample).round() if kind == "image" else sample).to_json()
        for sample in data["a"].test.inputs
    ]
    alarms, targets = np.array([record["is_anomaly"] for record in records]), data["a"].test.targets
    assert alarms[targets == 1].mean() == metrics["detection_rate"]
    assert alarms[targets == 0].mean() == metrics["false_alarm_rate"]
    assert records[0].keys() == {"input", "label", "score", "anomaly_score", "is_anomaly"}
    assert records[0]["label"] == "anomaly"


@pytest.mark.parametrize("kind", ["series", "audio", "table"])
def test_detector_tolerates_contamination(kind):
    data = {f"site-{seed}": make_splits(kind, seed, contamination=0.05) for seed in range(3)}
    for metrics in run_simulation(make_task(kind), data).metrics.values():
        assert metrics["detection_rate"] > 0.9 and metrics["false_alarm_rate"] < 0.1


@pytest.mark.parametrize(("kind", "rate"), [("table", 0.01), ("series", 0.01), ("series", 0.2)])
def test_mean_false_alarm_rate_of_devices_is_near_the_requested_rate(kind, rate):
    data = {f"site{seed}": make_splits(kind, seed, 800, 800) for seed in range(6)}
    metrics = run_simulation(make_task(kind, data={"false_alarm_rate": rate}), data).metrics
    assert rate / 4 < np.mean([site["false_alarm_rate"] for site in metrics.values()]) < 2 * rate


def test_labels_do_not_affect_the_model_and_only_autoencoder_weights_are_shared():
    splits = make_splits("table", 0)
    relabeled = DatasetSplits(ArrayDataset(splits.train.inputs, np.arange(200) % 2))
    first, second = (run_simulation(make_task("table"), {"a": data}) for data in (splits, relabeled))
    np.testing.assert_equal(first.trainers["a"].get_tensors(), second.trainers["a"].get_tensors())
    assert {name.rpartition(".")[0] for name in first.shared_tensors} == {
        f"head.autoencoder.{layer}" for layer in ("0.linear", "1.linear", "2")
    }


def test_late_joiner_gets_its_own_references_and_threshold():
    splits = make_splits("series", 2)
    louder = DatasetSplits(*(ArrayDataset(50 * part.inputs + 3, part.targets) for part in (splits.train, splits.test)))
    result = run_simulation(make_task("series"), {"a": make_splits("series", 0)}, late_joiners={"late": louder})
    assert result.metrics["late"]["f1"] > 0.9


class LineModel(nn.Module):
    """Returns the error of predicting the second column from the first."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1)

    def forward(self, rows):
        return (self.linear((rows[:, :1] - 50) / 5) - (rows[:, 1:] - 900) / 30).abs()


def test_custom_model_is_trained_on_its_error_and_gets_a_threshold():
    task = make_task("table", model={"name": "custom"}, method={"name": "fedavg"}, train={"lr": 0.1, "min_steps": 40})
    metrics = run_simulation(task, {"a": make_splits("table", 0)}, model=LineModel).metrics["a"]
    assert metrics["detection_rate"] == 1 and metrics["false_alarm_rate"] < 0.1


def test_export_refuses_a_detector_that_was_trained_on_a_fault(tmp_path):
    def train_and_export(splits, **options):
        run_simulation(make_task("series"), {"a": splits}, state_dir=tmp_path)
        data = DatasetSplits(splits.train)
        return export_model("a", tmp_path / "a.onnx", state_dir=tmp_path, data=data, **options)

    train_and_export(make_splits("series", 0))
    result = train_and_export(make_splits("series", 1), precision="auto")
    assert result.metadata.precision == "fp32"
    content = result.path.read_bytes()
    with pytest.raises(FedbnError, match=r"existing file flags as anomalous.*an alarm rate of"):
        train_and_export(make_splits("series", 2, contamination=1))
    assert result.path.read_bytes() == content
    for options in ({"bn": "online"}, {"precision": "int8"}):
        with pytest.raises(FedbnError, match="export an anomaly detector without these options"):
            export_model("a", tmp_path / "b.onnx", state_dir=tmp_path, **options)


def test_evaluate_reports_metrics_and_mistakes(tmp_path):
    splits = make_splits("table", 0)
    splits.test.targets[1] = 1  # a normal sample that is labeled as an anomaly
    metrics = run_simulation(make_task("table"), {"a": splits}, state_dir=tmp_path).metrics["a"]
    arguments = ["--client-id", "a", "--state-dir", tmp_path, "--data", write_splits(tmp_path / "a.npz", splits)]
    result = CliRunner().invoke(evaluate_command, [*map(str, arguments), "--json", "--report", tmp_path / "a.html"])
    assert {name: json.loads(result.stdout)[name] for name in metrics} == pytest.approx(metrics)
    assert "normal (score 0." in (tmp_path / "a.html").read_text()


def test_compare_ranks_methods_on_data_without_training_labels(tmp_path):
    paths = [write_splits(tmp_path / f"site{seed}.npz", make_splits("table", seed)) for seed in range(2)]
    arguments = [write_task(tmp_path, make_task("table")), *paths, "--methods", "fedbn,local,centralised", "--seeds", 1]
    result = CliRunner().invoke(
        compare_command, [*map(str, arguments), "--jobs", "1", "--report", str(tmp_path / "a.html")]
    )
    assert result.exit_code == 0, result.output
    assert "auroc" in result.output and "Use " in result.output and "missing" not in result.output
