import numpy as np
import pytest

from coordinator.monitoring.outliers import OutlierDetector
from coordinator.state.records import ClientRoundRecord, RoundRecord
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.task import parse_task
from fedbn.task_types.registry import create_task_type
from fedbn_sim.simulator import run_simulation


def add_rounds(detector, metric_name, values, round_numbers):
    """Report `values` from clients "0", "1" and so on, and return each round's new outliers."""
    records = [ClientRoundRecord(str(index), 1, 1, {metric_name: value}, 0, 0) for index, value in enumerate(values)]
    return [detector.add_round(RoundRecord(number, 1, 0, 0, records)) for number in round_numbers]


@pytest.mark.parametrize(
    ("table", "metric_name", "values", "expected"),
    [
        ({"classes": ["a", "b"]}, "validation_accuracy", [95, 98, 40], ["2"]),
        ({"classes": ["a", "b"]}, "train_accuracy", [10, 96], ["0"]),
        ({"classes": ["a", "b"]}, "validation_accuracy", [100, 100, 90], []),
        ({"classes": ["a", "b"]}, "validation_accuracy", [60, 55, 30], []),
        ({"targets": ["y"]}, "validation_rmse", [0.1, 0.12, 0.9], ["2"]),
        ({"targets": ["y"]}, "validation_rmse", [100, 120, 250], []),
    ],
)
def test_outlier_is_reported_once_after_three_rounds(table, metric_name, values, expected):
    detector = OutlierDetector(create_task_type(table))
    assert add_rounds(detector, metric_name, values, range(1, 5)) == [[], [], expected, []]
    assert list(detector.warnings) == expected


def test_warning_names_both_values_and_expires_after_thirty_normal_rounds():
    detector = OutlierDetector(create_task_type({"classes": ["a", "b"]}))
    add_rounds(detector, "validation_accuracy", [95, 98, 65], range(1, 4))
    assert "in round 3 its accuracy was 65 and the fleet's median was 95" in detector.warnings["2"]
    add_rounds(detector, "validation_accuracy", [95, 98, 100], range(4, 33))
    assert list(detector.warnings) == ["2"]
    add_rounds(detector, "validation_accuracy", [95, 98, 100], [33])
    assert detector.warnings == {}


@pytest.mark.parametrize(("class_count", "sample_count"), [(2, 300), (4, 300), (2, 100)])
def test_only_client_with_swapped_labels_is_flagged_at_end_of_run(class_count, sample_count):
    rng = np.random.default_rng(0)
    centroids, labels = 2 * rng.normal(size=(class_count, 6)), np.arange(sample_count) % class_count
    data = {}
    for client_id in ("a", "b", "c", "swapped"):
        inputs = rng.normal(centroids[labels]).astype(np.float32)
        targets = np.where(labels < 2, 1 - labels, labels) if client_id == "swapped" else labels
        data[client_id] = DatasetSplits(ArrayDataset(inputs, targets))
    table = {"kind": "table", "features": list("uvwxyz"), "classes": list("abcd"[:class_count])}
    task = parse_task({"data": table, "model": {"name": "mlp"}, "rounds": {"count": 10}})
    detector = OutlierDetector(task.data.get_task_type())
    for record in run_simulation(task, data).round_records:
        detector.add_round(record)
    assert list(detector.warnings) == ["swapped"]
