import numpy as np
import pytest
from sklearn import metrics

from edge_client.data.load import load_data
from fedbn.errors import FedbnError
from fedbn.task import parse_task
from fedbn.task_types.anomaly_detection import compute_alarm_metrics
from tests.support.data_loading import write_file

TABLE = {"kind": "table", "features": ["x"], "task_type": "anomaly_detection"}
TASK = parse_task({"data": TABLE, "model": {"name": "autoencoder-table"}})


def read_targets(dataset):
    return dataset.get_batch(np.arange(len(dataset)))[1].tolist()


def test_metrics_match_scikit_learn_with_tied_scores():
    rng = np.random.default_rng(0)
    targets = rng.integers(2, size=200)
    scores = (rng.random(200) + targets / 2).round(1)
    assert compute_alarm_metrics(scores, targets) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(targets, scores),
            "f1": metrics.f1_score(targets, scores > 1),
            "detection_rate": metrics.recall_score(targets, scores > 1),
            "false_alarm_rate": 1 - metrics.recall_score(targets, scores > 1, pos_label=0),
        }
    )
    assert compute_alarm_metrics(np.array([0.5, 2]), np.zeros(2)) == {"false_alarm_rate": 0.5}


def test_label_column_marks_every_other_label_as_anomaly(tmp_path):
    path = write_file(tmp_path / "a.csv", "x,label\n1,OK\n2,\n3,0.0\n4,leak\n5,1\n")
    assert read_targets(load_data(TASK.data, path).train) == [0, 0, 0, 1, 1]
    assert read_targets(load_data(TASK.data.with_keys({"normal_labels": ["leak"]}), path).train) == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(("names", "expected"), [(("crack", "good"), [1, 0]), (("monday", "tuesday"), [0, 0])])
def test_directories_are_labels_only_beside_a_normal_one(names, expected, tmp_path):
    for name in names:
        write_file(tmp_path / name / "a.csv", "x\n1\n")
    assert read_targets(load_data(TASK.data, tmp_path).train) == expected


def test_mask_directory_of_mvtec_layout_is_ignored(tmp_path):
    for directory in ("train/good", "test/good", "test/crack", "ground_truth/crack"):
        write_file(tmp_path / directory / "a.csv", "x\n1\n")
    splits = load_data(TASK.data, tmp_path)
    assert (read_targets(splits.train), read_targets(splits.test)) == ([0], [1, 0])


def test_dataset_needs_no_targets_and_its_class_names_are_labels():
    class NamedDataset(list):
        classes = ("crack", "good")

    assert read_targets(load_data(TASK.data, [np.ones(1), np.zeros(1)]).train) == [0, 0]
    assert read_targets(load_data(TASK.data, NamedDataset([(np.ones(1), 0), (np.zeros(1), 1)])).train) == [1, 0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data": {"classes": ["a", "b"]}}, "takes no classes"),
        ({"data": {"false_alarm_rate": 5}}, "false_alarm_rate"),
        ({"data": {"task_type": None, "classes": ["a", "b"], "normal_labels": ["a"]}}, "normal_labels is for"),
        ({"model": {"name": "mlp"}}, "use autoencoder-table"),
        ({"train": {"validation_fraction": 0}}, "sets its threshold"),
        ({"rounds": {"early_stopping_rounds": 2}}, "no labels to stop on"),
        ({"privacy": {"epsilon": 8}}, "cannot be combined with privacy.epsilon"),
    ],
)
def test_task_rejects_conflicting_keys(overrides, message):
    with pytest.raises(FedbnError, match=message):
        TASK.with_overrides(**overrides)
