import numpy as np
import pytest
from torch import nn

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.rounds.job_errors import JobError
from export import Predictor, export_model
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation


def make_splits(compute_target, low, high, noise, seed=0):
    """Return 150 training and 300 test rows, whose first feature is uniform from `low` to `high`."""
    rng = np.random.default_rng(seed)
    inputs = np.c_[rng.uniform(low, high, 450), rng.normal(size=450)].astype(np.float32)
    targets = (compute_target(*inputs.T) + noise * rng.normal(size=450)).astype(np.float32)[:, None]
    return DatasetSplits(ArrayDataset(inputs[:150], targets[:150]), ArrayDataset(inputs[150:], targets[150:]))


def run_regression(clients, target_range=None, **options):
    """Return each client's test RMSE. `target_range` defaults to the range of all training targets."""
    targets = np.concatenate([splits.train.targets for splits in clients.values()])
    ranges = {"price": target_range or [float(targets.min()), float(targets.max())]}
    data_table = {"kind": "table", "features": ["area", "other"], "targets": ["price"], "ranges": ranges}
    model_name = "custom" if "model" in options else "mlp"
    task = parse_task({"data": data_table, "model": {"name": model_name}, "rounds": {"count": 12}})
    return {name: metrics["rmse"] for name, metrics in run_simulation(task, clients, **options).metrics.items()}


def compute_price(area, other):
    return 3 * area


def remove_targets(splits):
    return DatasetSplits(ArrayDataset(splits.train.inputs), splits.test)


@pytest.mark.parametrize(
    "client_arguments",
    [
        [(compute_price, low, high, 1) for low, high in ((20, 60), (60, 120), (150, 250))],
        [(lambda x, z, gain=gain: gain * (x**2 + z + 5), -1, 2, 0.05 * gain) for gain in (1e-3, 1, 1e4)],
        [(lambda x, z, offset=offset: x * z + offset, -1, 1, 0.05) for offset in (-500, 0, 40)],
        [(lambda x, z: 100 * np.sqrt(x) + z, low, 4 * low, 1) for low in (1, 10, 100)],
    ],
    ids=["adjacent", "gains", "offsets", "curved"],
)
def test_clients_with_different_target_ranges_match_training_alone(client_arguments):
    clients = {f"c{seed}": make_splits(*arguments, seed) for seed, arguments in enumerate(client_arguments)}
    errors = run_regression(clients)
    ratios = [errors[name] / run_regression({name: splits})[name] for name, splits in clients.items()]
    # For a curved function, one client's error varies by about 10 % between seeds.
    assert np.mean(ratios) < 1.05
    assert max(ratios) < 1.2


def test_clients_with_adjacent_ranges_match_least_squares_fit_of_linear_function():
    clients = {f"c{low}": make_splits(compute_price, low, 2 * low, 1, seed=low) for low in (20, 60, 150)}
    for name, error in run_regression(clients).items():
        train, test = clients[name].train, clients[name].test
        coefficients = np.linalg.lstsq(np.c_[train.inputs, np.ones(len(train))], train.targets, rcond=None)[0]
        residuals = np.c_[test.inputs, np.ones(len(test))] @ coefficients - test.targets
        assert error < 1.03 * np.sqrt(np.square(residuals).mean())


@pytest.mark.parametrize(
    "options",
    [{}, {"model": lambda: nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 1))}],
    ids=["built-in", "custom"],
)
@pytest.mark.parametrize("extreme_targets", [[700], [-9999] * 4, [1e12, -1e9]])
def test_extreme_targets_do_not_increase_error(extreme_targets, options):
    splits = make_splits(compute_price, 1, 2, 0.3)
    splits.train.targets[: len(extreme_targets), 0] = extreme_targets
    assert run_regression({"a": splits}, **options)["a"] < 0.4


@pytest.mark.parametrize("target_range", [[60, 180], [0, 2000], [-2, 2]])
def test_unlabeled_client_exports_predictions_in_units_of_fleet(target_range, tmp_path):
    first, second, third = (make_splits(compute_price, 20, 60, 1, seed) for seed in range(3))
    run_regression(
        {"a": first, "b": second}, target_range, late_joiners={"c": remove_targets(third)}, state_dir=tmp_path
    )
    predictor = Predictor(export_model("c", tmp_path / "c.onnx", state_dir=tmp_path).path)
    assert np.abs(predictor.logits(third.test.inputs) - third.test.targets).mean() < 0.2 * third.test.targets.std()


def test_unlabeled_client_is_refused_when_target_ranges_differ():
    low, high = make_splits(compute_price, 20, 60, 1), make_splits(compute_price, 150, 250, 1)
    with pytest.raises(JobError, match="'price' has a different range on each device"):
        run_regression({"a": low, "b": high}, late_joiners={"c": remove_targets(low)})
