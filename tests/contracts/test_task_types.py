"""The contract of every registered task type, and an example of adding one."""

import numpy as np
import pytest
import torch
from torch import nn

from edge_client.data.load import load_data
from edge_client.training.trainer import Trainer
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.task import parse_task
from fedbn.task_types.base import Loss
from fedbn.task_types.object_detection.boxes import make_cell_grid
from fedbn.task_types.registry import TASK_TYPES, create_task_type, get_task_type_class
from fedbn.task_types.regression import Regression
from tests.support.data_loading import write_file

TABLES_BY_OUTPUT_KEY = {
    "classes": {"kind": "table", "features": ["x"], "classes": ["a", "b", "c"]},
    "targets": {"kind": "table", "features": ["x"], "targets": ["a", "b", "c"]},
    "vocabulary": {"kind": "text", "shape": [4], "vocabulary": ["a", "b", "c"]},
}
TABLES_BY_OUTPUT_KEY[""] = {"kind": "table", "features": ["x"]}
BOX_TABLE = {"kind": "image", "shape": [3, 32, 64], "classes": ["a", "b", "c"]}


@pytest.fixture(params=TASK_TYPES)
def config(request):
    task_type = TASK_TYPES[request.param]
    table = BOX_TABLE if task_type.has_box_targets else TABLES_BY_OUTPUT_KEY[task_type.output_key]
    return DataConfig(**table, task_type=request.param)


def make_batch(config):
    """Return inputs, random logits, and the targets that those logits predict."""
    inputs = config.get_modality().make_dummy_inputs(8)
    logits = np.random.default_rng(0).normal(size=(8, *config.output_shape)).astype(np.float32)
    if config.get_task_type().has_box_targets:
        cells = make_cell_grid(config.input_shape)
        logits[..., :4] = np.hstack([cells[:, :2] - cells[:, 2:] / 2, cells[:, :2] + cells[:, 2:] / 2])
        logits[..., 4:] = np.where(logits[..., 4:] > 1, 5, -9) + logits[..., 4:]
    if config.get_task_type().detects_anomalies:
        logits = np.float32([[2], [-2]] * 4)
    return inputs, logits, config.get_task_type().get_predictions(inputs, logits)


def test_predictions_match_target_spec(config):
    _, _, targets = make_batch(config)
    assert (targets.shape[1:], targets.dtype) == config.get_task_type().get_target_spec(config.input_shape)


def test_loss_is_differentiable_and_lower_for_correct_outputs(config):
    _, logits, targets = make_batch(config)
    loss = config.get_task_type().create_loss(label_smoothing=0, balance=0, get_class_counts=None, corrects_bias=False)
    outputs, targets = torch.from_numpy(logits).requires_grad_(), torch.from_numpy(targets)
    worse_outputs = outputs + 1 if config.get_task_type().detects_anomalies else -outputs
    assert loss.compute(outputs, targets) < loss.compute(worse_outputs, targets)
    loss.compute(-outputs, targets).backward()
    assert outputs.grad.isfinite().all() and outputs.grad.any()


def test_metrics_have_declared_names_and_directions(config):
    task_type = config.get_task_type()
    _, logits, targets = make_batch(config)

    def compute_metrics(outputs):
        accumulator = task_type.create_metrics()
        accumulator.update(torch.from_numpy(outputs), torch.from_numpy(targets))
        return accumulator.compute()

    correct_metrics, incorrect_metrics = compute_metrics(logits), compute_metrics(-logits)
    assert set(correct_metrics) == set(task_type.metric_names)
    for name in task_type.metric_names:
        sign = -1 if name in task_type.minimized_metrics else 1
        assert sign * correct_metrics[name] > sign * incorrect_metrics[name]


def test_agreement_is_100_only_for_equal_predictions(config):
    task_type = config.get_task_type()
    inputs, logits, targets = make_batch(config)
    assert task_type.measure_agreement(targets, targets) == 100
    assert task_type.measure_agreement(task_type.get_predictions(inputs, -logits), targets) < 50


def test_decode_output_returns_label_of_its_outputs(config):
    task_type = create_task_type(config.model_dump(mode="json"))
    inputs, logits, _ = make_batch(config)
    label, score, outputs = task_type.decode_output(task_type.select_output(inputs[0], logits[0]))
    assert outputs.shape == (config.output_size,)
    if task_type.detects_anomalies:
        assert (label, score) == ("anomaly", None)
    elif score is None:
        assert label == outputs[0]
    else:
        assert (label, score) == ("abc"[outputs.argmax()], outputs.max())
        assert task_type.has_box_targets or outputs.sum() == pytest.approx(1)


def test_registry_rejects_unknown_name():
    with pytest.raises(FedbnError, match="did you mean 'regression'"):
        get_task_type_class("regresion")


class MedianRegression(Regression):
    """Predicts the median of each target instead of the mean."""

    name = "median_regression"

    def create_loss(self, **options):
        from torch.nn import functional

        return Loss(functional.l1_loss)

    def adjust_defaults(self, defaults):
        return {"min_steps": 200, "lr": 0.02, "weight_decay": 0}


def test_new_task_type_trains_and_decodes_after_one_registry_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(TASK_TYPES, MedianRegression.name, MedianRegression)
    table = {"kind": "table", "features": ["x"], "targets": ["y"]}
    assert DataConfig(**table).get_task_type().name == "regression"
    task = parse_task(
        {
            "data": table | {"task_type": "median_regression"},
            "model": {"name": "custom"},
            "method": {"name": "local"},
            "rounds": {"count": 1},
        }
    )
    data_file = write_file(tmp_path / "data.csv", "x,y\n" + "0,2\n" * 8 + "0,100\n" * 2)  # median 2, mean 21.6
    trainer = Trainer(task, load_data(task.data, data_file), client_id="a", model=nn.Linear(1, 1))

    assert trainer.train_round(1, {}).step_count == 200
    logits = trainer.model(torch.zeros(1, 1)).detach().numpy()
    prediction, _, _ = create_task_type(task.data.model_dump(mode="json")).decode_output(logits[0])
    assert prediction == pytest.approx(2, abs=0.1)
