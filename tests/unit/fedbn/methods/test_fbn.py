import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.errors import FedbnError
from fedbn_sim.simulator import run_simulation
from tests.support.trainers import (
    get_shared_tensors,
    make_client_datasets,
    make_sgd_task,
    make_trainer,
    read_all_tensors,
    with_method_options,
)

INITIAL_STATISTICS = {"0.running_mean": np.zeros(1, np.float32), "0.running_var": np.ones(1, np.float32)}


def make_report(mean, variance, count=2):
    values = {"0.running_mean": mean, "0.running_var": variance, "0.values_seen": count}
    return {name: np.array([value], np.float32) for name, value in values.items()}


def reduce_reports(method, reports):
    statistics = method.reduce_statistics(INITIAL_STATISTICS, reports)
    return statistics["0.running_mean"].item(), statistics["0.running_var"].item()


def make_norm_first_model():
    """Return a model with two channels of length 2, so that `values_seen` differs from the sample count."""
    return nn.Sequential(nn.Unflatten(1, (2, 2)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 3))


def test_fbn_pools_two_batches_as_computed_by_hand():
    batches_0_2_and_4_6 = [make_report(1, 1), make_report(5, 1)]
    assert reduce_reports(make_sgd_task("fbn").create_method(), batches_0_2_and_4_6) == pytest.approx((0.3, 47 / 30))


@pytest.mark.parametrize("batch_size", [1000, 4])
def test_fbn_statistics_match_batch_norm_on_concatenated_batches(batch_size):
    data = make_client_datasets(a=3, b=8, c=20)
    shared_tensors = run_simulation(
        make_sgd_task("fbn", train={"batch_size": batch_size}), data, model=make_norm_first_model
    ).shared_tensors
    reference_model = make_norm_first_model()
    for _ in range(4):
        reference_model(torch.cat([read_all_tensors(client_splits.train)[0] for client_splits in data.values()]))
    np.testing.assert_allclose(shared_tensors["1.running_mean"], reference_model[1].running_mean, atol=1e-6)
    np.testing.assert_allclose(shared_tensors["1.running_var"], reference_model[1].running_var, rtol=1e-5)


def test_fbn_pools_moments_exactly_over_steps():
    trainer = make_trainer(make_sgd_task("fbn", train={"batch_size": 7}), model=make_norm_first_model)
    result = trainer.train_round(1, get_shared_tensors(trainer))
    values = read_all_tensors(trainer.data.train)[0].view(-1, 2, 2)
    assert result.extra_tensors["1.values_seen"] == 48
    np.testing.assert_allclose(trainer.get_tensors()["1.running_var"], values.var((0, 2), correction=0), rtol=1e-5)


def test_fbn_normalizes_with_global_statistics_in_training():
    trainer = make_trainer(make_sgd_task("fbn"), model=make_norm_first_model)
    shared_tensors = get_shared_tensors(trainer) | {
        "1.running_mean": np.float32([3, -1]),
        "1.running_var": np.float32([4, 9]),
    }
    x, y = read_all_tensors(trainer.data.train)
    logits = trainer.model[3]((x - torch.tensor([3, 3, -1, -1])) / torch.tensor([2, 2, 3, 3]))
    assert trainer.train_round(1, shared_tensors).loss == pytest.approx(
        functional.cross_entropy(logits, y).item(), 1e-4
    )


@pytest.mark.parametrize("nnm", [False, True])
@pytest.mark.parametrize("rule", ["median", "trimmed-mean"])
@pytest.mark.parametrize("seed", range(3))
def test_robust_fbn_ignores_two_outliers_in_ten_reports(rule, nnm, seed):
    rng = np.random.default_rng(seed)
    outliers = [make_report(rng.normal() * 10.0 ** rng.integers(30), 10.0**power) for power in (-9, 20)]
    valid_reports = [make_report(3, 2, count=10**9)] * 8
    method = with_method_options(make_sgd_task("fbn-robust"), rule=rule, nnm=nnm).create_method()
    assert reduce_reports(method, outliers + valid_reports) == pytest.approx((0.3, 1.1))
    assert reduce_reports(make_sgd_task("fbn").create_method(), outliers + valid_reports) != pytest.approx((0.3, 1.1))


@pytest.mark.parametrize(
    ("rule", "nnm", "expected_mean"), [("median", False, 2), ("trimmed-mean", False, 3), ("trimmed-mean", True, 2.25)]
)
def test_robust_fbn_rules_match_hand_computed_means(rule, nnm, expected_mean):
    method = with_method_options(make_sgd_task("fbn-robust"), rule=rule, nnm=nnm).create_method()
    assert reduce_reports(method, [make_report(mean, 1) for mean in (0, 1, 2, 6, 100)])[0] == pytest.approx(
        0.1 * expected_mean
    )


@pytest.mark.parametrize("name", ["fbn", "fbn-robust"])
@pytest.mark.parametrize(
    "invalid_report", [make_report(np.nan, 1), make_report(1, -1), make_report(1, np.inf), make_report(1, 1, count=-5)]
)
def test_fbn_excludes_invalid_reports(name, invalid_report):
    method = make_sgd_task(name).create_method()
    assert reduce_reports(method, [make_report(1, 1), invalid_report]) == reduce_reports(method, [make_report(1, 1)])
    assert method.reduce_statistics(INITIAL_STATISTICS, [invalid_report]) is None


def test_fbn_keeps_statistics_when_layer_never_runs():
    assert reduce_reports(make_sgd_task("fbn").create_method(), [make_report(5, 5, count=0)]) == (0, 1)


def test_fbn_rejects_layers_without_running_statistics():
    data = DatasetSplits(ArrayDataset(np.eye(4, dtype=np.float32), np.zeros(4, np.int64)))
    model = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3))
    with pytest.raises(FedbnError, match="track_running_stats=True"):
        make_trainer(make_sgd_task("fbn"), data=data, model=model)
