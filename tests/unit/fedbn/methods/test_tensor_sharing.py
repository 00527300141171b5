"""The defining property of each method that selects which tensors are shared, downloaded or trained."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedbn.errors import FedbnError
from fedbn.models.introspection import get_arrays, load_tensors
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
    read_all_tensors,
    with_method_options,
)

BODY, HEAD = {"0.weight", "0.bias"}, {"3.weight", "3.bias"}
AFFINE, STATISTICS = {"1.weight", "1.bias"}, {"1.running_mean", "1.running_var"}
COUNTER = {"1.num_batches_tracked"}
SEVERAL_STEPS = {"batch_size": 8}


def train_final_models(task, data=None):
    result = run_simulation(task, data or make_client_datasets(a=24, b=40), model=make_mlp)
    return {client_id: trainer.get_tensors() for client_id, trainer in result.trainers.items()}


def get_names_differing_between_clients(task):
    models = train_final_models(task)
    return get_changed_names(models["a"], models["b"]) - COUNTER


def test_fedavg_computes_sample_weighted_mean_including_statistics():
    task, data = make_sgd_task("fedavg", rounds={"count": 1}), make_client_datasets(a=10, b=30)
    expected = dict.fromkeys(BODY | HEAD | AFFINE | STATISTICS, 0)
    for client_id, weight in (("a", 0.25), ("b", 0.75)):
        model = make_trainer(task).model.train()
        x, y = read_all_tensors(data[client_id].train)
        functional.cross_entropy(model(x), y).backward()
        stepped_tensors = {name: p - 0.1 * p.grad for name, p in model.named_parameters()}
        stepped_tensors |= {
            "1.running_mean": 0.1 * model[0](x).mean(0),
            "1.running_var": 0.9 + 0.1 * model[0](x).var(0),
        }
        expected = {name: total + weight * stepped_tensors[name].detach().numpy() for name, total in expected.items()}
    shared_tensors = run_simulation(task, data, model=make_mlp).shared_tensors
    assert shared_tensors.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(shared_tensors[name], expected[name], atol=1e-6)


def test_fedbn_keeps_batch_norm_state_local():
    trainer = make_trainer(with_method_options(make_sgd_task(), recalibrate=False))
    assert get_shared_tensors(trainer).keys() == BODY | HEAD
    trainer.train_round(1, get_shared_tensors(trainer))
    before = copy_tensors(trainer.get_tensors())
    trainer.finalize_model({name: tensor + 1 for name, tensor in before.items()}, is_late_joiner=False)
    assert get_changed_names(before, trainer.get_tensors()) == BODY | HEAD
    assert trainer.get_local_state().keys() == AFFINE | STATISTICS | COUNTER


@pytest.mark.parametrize(
    ("method", "options", "local_names"),
    [
        ("fedavg", {}, set()),
        ("fedbn", {}, AFFINE | STATISTICS),
        ("silobn", {}, STATISTICS),
        ("static-bn", {}, STATISTICS),
        ("fedper", {}, HEAD),
        ("fedrep", {}, HEAD),
        ("fedbn", {"local_head": True}, AFFINE | STATISTICS | HEAD),
        ("partialfed", {}, AFFINE | STATISTICS | HEAD),
        ("fedavg", {"recalibrate": True}, STATISTICS),
    ],
)
def test_final_models_differ_only_in_local_tensors(method, options, local_names):
    assert get_names_differing_between_clients(with_method_options(make_sgd_task(method), **options)) == local_names


def test_silobn_keeps_statistics_local():
    trainer = make_trainer(with_method_options(make_sgd_task("silobn"), recalibrate=False))
    before = copy_tensors(trainer.get_tensors())
    trainer.finalize_model({name: tensor + 1 for name, tensor in before.items()}, is_late_joiner=False)
    assert get_changed_names(before, trainer.get_tensors()) == BODY | HEAD | AFFINE


def test_local_method_ignores_other_clients_data():
    first = train_final_models(make_sgd_task("local"), {"a": make_table_dataset("a"), "b": make_table_dataset("b")})
    second = train_final_models(
        make_sgd_task("local"), {"a": make_table_dataset("a"), "b": make_table_dataset("other")}
    )
    assert not get_changed_names(first["a"], second["a"])
    assert get_changed_names(first["b"], second["b"]) >= HEAD


def test_fedprox_equals_fedavg_when_mu_is_zero():
    fedavg = train_final_models(make_sgd_task("fedavg", train=SEVERAL_STEPS))["a"]
    fedprox = make_sgd_task("fedprox", train=SEVERAL_STEPS)
    assert not get_changed_names(fedavg, train_final_models(with_method_options(fedprox, proximal_mu=0))["a"])
    assert get_changed_names(fedavg, train_final_models(fedprox)["a"]) >= HEAD


@pytest.mark.parametrize(("method", "proximal_names"), [("fedprox", BODY | HEAD | AFFINE), ("fedbn", BODY | HEAD)])
def test_proximal_term_matches_gradient_of_squared_distance(method, proximal_names):
    trainer = make_trainer(with_method_options(make_sgd_task(method, train={"min_steps": 3}), proximal_mu=2))
    model = copy.deepcopy(trainer.model).train()
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters() if name in proximal_names}
    x, y = read_all_tensors(trainer.data.train)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        distance = sum((model.get_parameter(name) - anchor).square().sum() for name, anchor in start.items())
        (functional.cross_entropy(model(x), y) + 2 / 2 * distance).backward()
        optimizer.step()
    trainer.train_round(1, get_shared_tensors(trainer))
    for name, expected in get_arrays(model).items():
        np.testing.assert_allclose(trainer.get_tensors()[name], expected, atol=1e-6)


def test_fixbn_trains_with_frozen_global_statistics_in_second_half():
    history = {}

    def record_tensors(round_number, trainers, shared):
        history[round_number] = copy_tensors(shared)

    task = make_sgd_task("fixbn")
    run_simulation(task, make_client_datasets(a=24, b=40), model=make_mlp, on_round=record_tensors)
    assert get_changed_names(history[1], history[2]) >= STATISTICS
    assert get_changed_names(history[2], history[4]) == BODY | HEAD | AFFINE

    trainer, frozen = make_trainer(task), make_mlp().eval()
    load_tensors(frozen, history[2])
    x, y = read_all_tensors(trainer.data.train)
    assert trainer.train_round(3, history[2]).loss == pytest.approx(functional.cross_entropy(frozen(x), y).item(), 1e-5)


def test_static_bn_updates_statistics_only_in_calibration():
    trainer = make_trainer(make_sgd_task("static-bn", train=SEVERAL_STEPS))
    before, changed_names = copy_tensors(trainer.get_tensors()), set()

    def record_changes(step_count, total):
        changed_names.update(get_changed_names(before, trainer.get_tensors()))
        return True

    trainer.train_round(1, get_shared_tensors(trainer), on_step=record_changes)
    assert changed_names >= HEAD | AFFINE and not changed_names & (STATISTICS | COUNTER)

    trained_tensors = copy_tensors(trainer.get_tensors())
    trainer.finalize_model(get_shared_tensors(trainer), is_late_joiner=False)
    assert get_changed_names(trained_tensors, trainer.get_tensors()) <= STATISTICS
    inputs = trainer.model[0](read_all_tensors(trainer.data.train)[0]).detach()
    np.testing.assert_allclose(trainer.get_tensors()["1.running_mean"], inputs.mean(0), atol=1e-5)


def test_fedper_keeps_head_local():
    trainer = make_trainer(make_sgd_task("fedper"))
    assert get_shared_tensors(trainer).keys() == BODY | AFFINE | STATISTICS
    before = copy_tensors(trainer.get_tensors())
    trainer.finalize_model({name: tensor + 1 for name, tensor in before.items()}, is_late_joiner=False)
    assert not get_changed_names(before, trainer.get_tensors()) & HEAD


def test_fedrep_trains_head_then_body():
    trainer = make_trainer(with_method_options(make_sgd_task("fedrep"), head_passes=3))
    after = {0: copy_tensors(trainer.get_tensors())}

    def record_tensors(step_count, total):
        after[step_count] = copy_tensors(trainer.get_tensors())
        return True

    assert trainer.train_round(1, get_shared_tensors(trainer), on_step=record_tensors).step_count == 4
    assert get_changed_names(after[0], after[3]) == HEAD
    changed_names = get_changed_names(after[3], after[4])
    assert changed_names >= {"0.weight"} | AFFINE | STATISTICS and not changed_names & HEAD


def test_fedrep_trains_body_when_budget_is_zero():
    trainer = make_trainer(make_sgd_task("fedrep"))
    before = copy_tensors(trainer.get_tensors())
    assert trainer.train_round(1, get_shared_tensors(trainer), budget_s=0).step_count == 2
    assert "0.weight" in get_changed_names(before, trainer.get_tensors())


@pytest.mark.parametrize(("keep", "equivalent_method"), [([], "fedavg"), (["norm", "head", "body"], "local")])
def test_partialfed_equals_fedavg_or_local_at_extremes_of_keep(keep, equivalent_method):
    partialfed_models = train_final_models(with_method_options(make_sgd_task("partialfed"), keep=keep))
    for client_id, expected in train_final_models(make_sgd_task(equivalent_method)).items():
        assert not get_changed_names(expected, partialfed_models[client_id])


def test_finetuning_changes_local_model_only():
    runs = [
        run_simulation(
            with_method_options(make_sgd_task("fedavg"), finetune_epochs=epochs),
            make_client_datasets(a=24, b=40),
            model=make_mlp,
        )
        for epochs in (0, 5)
    ]
    assert not get_changed_names(runs[0].shared_tensors, runs[1].shared_tensors)
    assert not get_changed_names(runs[0].shared_tensors, runs[0].trainers["a"].get_tensors())
    assert get_changed_names(runs[1].shared_tensors, runs[1].trainers["a"].get_tensors()) >= HEAD | {"0.weight"}


@pytest.mark.parametrize("method", ["fedbn", "silobn", "fixbn", "static-bn", "fbn", "fbn-robust"])
def test_batch_norm_method_rejects_model_without_batch_norm(method):
    with pytest.raises(FedbnError, match=rf"{method} needs BatchNorm.*choose fedavg"):
        make_trainer(make_sgd_task(method), model=lambda: nn.Linear(4, 3))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"method": {"name": "fedbm"}}, "did you mean 'fedbn'"),
        ({"method": {"clipping": 0.1}}, "clipping is an option of fedwon, not of fedbn"),
        ({"train": {"augment": ["flip"]}}, "'flip' does not apply to table data"),
        ({"train": {"lr": 0}}, "train.lr: expected greater than 0"),
    ],
)
def test_task_error_names_invalid_method_or_train_key(tables, message):
    with pytest.raises(FedbnError, match=message):
        make_sgd_task().with_overrides(**tables)
