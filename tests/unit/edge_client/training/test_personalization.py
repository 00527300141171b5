import numpy as np
import pytest

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.errors import DataError, FedbnError
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.tasks import make_image_task
from tests.support.trainers import (
    copy_tensors,
    get_changed_names,
    get_shared_tensors,
    make_client_datasets,
    make_mlp,
    make_sgd_task,
    make_stripe_dataset,
    make_table_dataset,
    make_trainer,
    read_all_tensors,
)

STATISTICS = {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


def make_unlabeled_dataset(client_id, count=24):
    return DatasetSplits(
        ArrayDataset(make_table_dataset(client_id, count).train.inputs), make_table_dataset(client_id, count).train
    )


def test_unlabeled_late_joiner_recalibrates_only_statistics():
    trainer = make_trainer(make_sgd_task(), data=make_unlabeled_dataset("new"))
    trainer.get_tensors()["3.weight"] *= 100  # confident predictions pass the check of class coverage
    before = copy_tensors(trainer.get_tensors())
    trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=True)
    assert not trainer.can_train
    assert get_changed_names(before, trainer.get_tensors()) == STATISTICS
    inputs = trainer.model[0](read_all_tensors(make_table_dataset("new").train)[0]).detach()
    np.testing.assert_allclose(trainer.get_tensors()["1.running_mean"], inputs.mean(0), atol=1e-5)
    np.testing.assert_allclose(trainer.get_tensors()["1.running_var"], inputs.var(0), rtol=1e-4)
    assert trainer.model[1].momentum == 0.1


@pytest.mark.parametrize(
    ("method", "expected_names"),
    [("fedbn", {"1.weight", "1.bias"} | STATISTICS), ("fedper", {"3.weight", "3.bias"}), ("fedavg", set())],
)
def test_labeled_late_joiner_trains_only_local_tensors(method, expected_names):
    trainer = make_trainer(make_sgd_task(method))
    before = copy_tensors(trainer.get_tensors())
    trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=True)
    assert get_changed_names(before, trainer.get_tensors()) == expected_names


@pytest.mark.parametrize(
    ("method", "count", "is_tuned"), [("fedbn", 3, True), ("fedbn", 2, False), ("fedavg", 3, False)]
)
def test_late_joiner_finetunes_shared_weights_when_it_has_every_class(method, count, is_tuned):
    trainer = make_trainer(make_image_task(method={"name": method}), data=make_stripe_dataset("new", count), model=None)
    before = copy_tensors(trainer.get_tensors())
    trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=True)
    assert ("head.weight" in get_changed_names(before, trainer.get_tensors())) == is_tuned


@pytest.mark.parametrize("method", ["local", "fedper", "partialfed"])
def test_unlabeled_client_rejects_method_with_local_weights(method):
    with pytest.raises(FedbnError, match="provide labeled data"):
        make_trainer(make_sgd_task(method), data=make_unlabeled_dataset("new"))


def test_late_joiners_get_accurate_models_from_global_weights():
    task = make_sgd_task(train={"min_steps": 10, "lr": 0.3}, rounds={"count": 8})
    late_joiners = {"labeled": make_table_dataset("new", 100), "unlabeled": make_unlabeled_dataset("new", 100)}
    metrics = run_simulation(
        task, make_client_datasets(a=100, b=100), model=make_mlp, late_joiners=late_joiners
    ).metrics
    assert metrics["labeled"]["train_accuracy"] >= metrics["unlabeled"]["accuracy"] > 65  # chance is 33


def test_unlabeled_late_joiner_is_refused_when_its_data_has_one_class():
    data_table = {"kind": "series", "shape": [1, 64], "classes": list("abcdefgh")}
    task = parse_task({"data": data_table, "model": {"name": "cnn-1d"}, "rounds": {"count": 4}})
    rng = np.random.default_rng(0)

    def make_windows(labels):
        phases = (0.3 + 0.3 * labels[:, None, None]) * np.arange(64) + rng.uniform(0, 7, (len(labels), 1, 1))
        return (np.sin(phases) + rng.normal(0, 0.3, phases.shape)).astype(np.float32)

    labels = np.arange(80) % 8
    shared_tensors = run_simulation(
        task, {"a": DatasetSplits(ArrayDataset(make_windows(labels), labels))}
    ).shared_tensors

    def join_late(labels):
        trainer = make_trainer(task, data=DatasetSplits(ArrayDataset(make_windows(labels))), model=None)
        trainer.finalize_model(shared_tensors, is_late_joiner=True)

    join_late(labels)
    with pytest.raises(DataError, match=r"appears to have [01] of 8 classes"):
        join_late(0 * labels)
