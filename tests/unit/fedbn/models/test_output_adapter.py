from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional

from fedbn.model_factory import build_model
from tests.support.custom_models import CallbackModel, export_client, train_client
from tests.support.trainers import make_sgd_task, read_all_tensors

AuxiliaryOutputs = namedtuple("AuxiliaryOutputs", ["auxiliary_logits", "logits"])


def apply_softmax(model, inputs):
    return model.mlp(inputs).softmax(1)


def add_auxiliary_logits(model, inputs):
    return AuxiliaryOutputs(model.auxiliary_head(inputs), model.mlp(inputs)) if model.training else model.mlp(inputs)


def sum_losses(outputs, targets):
    return sum(functional.cross_entropy(logits, targets) for logits in outputs)


def compute_probability_loss(probabilities, targets):
    return functional.nll_loss(probabilities.log(), targets)


@pytest.mark.parametrize(
    ("compute_result", "attributes"),
    [
        (apply_softmax, {}),
        (apply_softmax, {"loss": compute_probability_loss}),
        (lambda model, x: model.mlp(x) if model.training else model.mlp(x).softmax(1), {}),
        (lambda model, x: model.mlp(x).log_softmax(1), {"loss": nn.NLLLoss()}),
        (lambda model, x: {"features": x, "probabilities": model.mlp(x).log_softmax(1).exp()}, {}),
        (lambda model, x: (x, model.mlp(x)), {}),
        (add_auxiliary_logits, {"auxiliary_head": nn.Linear(4, 3), "loss": sum_losses}),
    ],
)
def test_exported_score_is_probability_of_model(compute_result, attributes, tmp_path):
    model = CallbackModel(compute_result, **attributes)
    trainer = train_client(model, tmp_path)
    inputs, targets = read_all_tensors(trainer.data.train)
    expected_scores, expected_indices = trainer.model.mlp(inputs).softmax(1).max(1)
    predictor = export_client(model, tmp_path)
    scores = [predictor.predict(row).score for row in inputs.numpy()]
    assert scores == pytest.approx(expected_scores.tolist(), abs=1e-4)
    assert max(scores) > 0.9
    assert (expected_indices == targets).float().mean() > 0.8


def test_exported_score_of_sigmoid_model_is_normalized_probability(tmp_path):
    model = CallbackModel(lambda model, x: model.mlp(x).sigmoid())
    trainer = train_client(model, tmp_path)
    inputs, _ = read_all_tensors(trainer.data.train)
    expected_scores = functional.normalize(trainer.model.mlp(inputs).sigmoid(), p=1).amax(1)
    predictor = export_client(model, tmp_path)
    scores = [predictor.predict(row).score for row in inputs.numpy()]
    assert scores == pytest.approx(expected_scores.tolist(), abs=0.01)
    assert max(scores) > 0.9


def test_regression_outputs_that_sum_to_one_are_unchanged():
    task = make_sgd_task(data={"classes": [], "targets": list("xyz")})
    outputs = build_model(task, CallbackModel(apply_softmax))(torch.eye(4))
    torch.testing.assert_close(outputs.sum(1), torch.ones(4))
