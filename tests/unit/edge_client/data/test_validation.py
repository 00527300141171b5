import numpy as np
import pytest

from edge_client.data.datasets import ArrayDataset
from edge_client.data.validation import split_validation
from fedbn.task import parse_task
from tests.support.trainers import get_shared_tensors, make_sgd_task, make_table_dataset, make_trainer

DATASET = make_table_dataset("a", 1000).train


def get_keys(dataset):
    return set(dataset.get_batch(np.arange(len(dataset)))[0].reshape(len(dataset), -1)[:, 0].tolist())


def test_split_is_unchanged_by_growth_order_and_relabeling():
    train, validation = map(
        get_keys, split_validation(make_sgd_task(), ArrayDataset(*DATASET.get_batch(np.arange(400))))
    )
    grown = ArrayDataset(DATASET.inputs[::-1], DATASET.targets)
    grown_train, grown_validation = map(get_keys, split_validation(make_sgd_task(), grown))
    assert train < grown_train
    assert validation < grown_validation
    assert grown_train.isdisjoint(grown_validation)
    assert 70 < len(grown_validation) == 1000 - len(grown_train) < 130


@pytest.mark.parametrize(
    ("sample_count", "overrides", "is_split"),
    [
        (199, {}, False),
        (200, {}, True),
        (200, {"train": {"validation_fraction": 0}}, False),
        (60, {"train": {"validation_fraction": 0.2}}, True),
        (60, {"rounds": {"early_stopping_rounds": 2}}, True),
    ],
)
def test_small_dataset_is_split_only_on_request(sample_count, overrides, is_split):
    _, validation = split_validation(make_sgd_task(**overrides), make_table_dataset("a", sample_count).train)
    assert (validation is not None) == is_split


def test_series_validates_on_last_windows():
    task = parse_task({"data": {"kind": "series", "shape": [1, 1], "classes": ["x", "y"]}, "model": {"name": "custom"}})
    dataset = ArrayDataset(np.arange(200, dtype=np.float32).reshape(-1, 1, 1), np.arange(200) % 2)
    assert get_keys(split_validation(task, dataset)[1]) == set(range(180, 200))


def test_round_reports_incoming_model_on_validation_samples_without_training_on_them():
    data = make_table_dataset("a", 300)
    trainer = make_trainer(make_sgd_task(), data=data)
    expected_accuracy = trainer.evaluate(trainer.validation)["accuracy"]
    trained_keys = set()
    trainer.model.register_forward_pre_hook(
        lambda model, inputs: trained_keys.update(inputs[0][:, 0].tolist() if model.training else ())
    )
    result = trainer.train_round(1, get_shared_tensors(trainer))
    assert result.metrics["validation_accuracy"] == expected_accuracy
    assert trained_keys == get_keys(data.train) - get_keys(trainer.validation)
    assert result.sample_count == len(trained_keys)
