import numpy as np
import pytest
from torch import nn

from edge_client.data.datasets import ArrayDataset, DatasetSplits, select_subset
from fedbn.errors import DataError
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.trainers import (
    copy_tensors,
    get_changed_names,
    get_shared_tensors,
    make_client_datasets,
    make_mlp,
    make_sgd_task,
    make_table_dataset,
    make_trainer,
)


class EvalModeBody(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()


def make_frozen_model(kind):
    body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, affine=kind != "no affine"))
    model = (EvalModeBody if kind == "train override" else nn.Sequential)(body, nn.Linear(6, 3))
    if kind == "eval":
        body.eval()
    elif kind != "train override":
        body.requires_grad_(False)
    return model


def make_dataset_with_classes(classes):
    dataset = make_table_dataset("a", 60).train
    return DatasetSplits(select_subset(dataset, np.flatnonzero(np.isin(dataset.targets, classes))))


@pytest.mark.parametrize("method", ["fedbn", "fbn"])
@pytest.mark.parametrize("kind", ["requires_grad", "no affine", "eval", "train override"])
def test_frozen_batch_norm_keeps_its_statistics(kind, method):
    task = make_sgd_task(method, rounds={"count": 2})
    result = run_simulation(task, make_client_datasets(a=24, b=24), model=lambda: make_frozen_model(kind))
    tensors = result.trainers["a"].get_tensors()
    np.testing.assert_allclose(tensors["0.1.running_mean"], 0, atol=1e-7)
    np.testing.assert_allclose(tensors["0.1.running_var"], 1, atol=1e-7)


def test_frozen_head_bias_is_not_corrected():
    model = make_mlp()
    model[3].requires_grad_(False)
    trainer = make_trainer(make_sgd_task(train={"balance": 0.2}), model=model)
    trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=False)
    np.testing.assert_array_equal(trainer.get_tensors()["3.bias"], model[3].bias)


@pytest.mark.parametrize(
    ("method", "classes", "is_trained"),
    [("fedbn", [0, 1, 2], True), ("fedbn", [0, 1], False), ("fedavg", [0, 1], True)],
)
def test_local_scale_and_shift_are_trained_only_with_every_class(method, classes, is_trained):
    trainer = make_trainer(make_sgd_task(method), data=make_dataset_with_classes(classes))
    before = copy_tensors(trainer.get_tensors())
    trainer.train_round(1, get_shared_tensors(trainer))
    changed_names = get_changed_names(before, trainer.get_tensors())
    assert "0.weight" in changed_names
    assert ("1.weight" in changed_names) == ("1.bias" in changed_names) == is_trained


def test_final_report_names_classes_without_evaluated_samples(caplog):
    trainer = make_trainer(make_sgd_task(), data=make_dataset_with_classes([0, 2]))
    trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=False)
    assert trainer.uncovered_classes == ["y"]
    assert "scores do not cover y" in caplog.text


def test_late_joiner_with_one_class_is_refused():
    trainer = make_trainer(make_sgd_task(), data=make_dataset_with_classes([0]))
    with pytest.raises(DataError, match=r"has 1 of 3 classes.* add samples of y, z"):
        trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=True)


def test_member_with_one_class_recognizes_its_own_class_and_the_other():
    rng = np.random.default_rng(0)

    def make_rows(labels):
        return ArrayDataset((50 + rng.normal(size=(len(labels), 4)) + 6 * labels[:, None]).astype(np.float32), labels)

    labels = np.arange(160) % 2
    data_table = {"kind": "table", "features": list("abcd"), "classes": ["healthy", "faulty"]}
    task = parse_task({"data": data_table, "model": {"name": "mlp"}, "rounds": {"count": 6}})
    data = {"both": DatasetSplits(make_rows(labels), make_rows(labels))}
    data["healthy"] = DatasetSplits(make_rows(0 * labels), make_rows(labels))
    assert all(metrics["accuracy"] > 95 for metrics in run_simulation(task, data).metrics.values())
