import pytest

from coordinator.state import run_store
from coordinator.state.checkpoint import to_checkpoint
from fedbn.errors import FedbnError
from fedbn.manifest import Manifest
from fedbn.task import parse_task
from tests.support.tasks import make_image_task


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"method": {"name": "fbn"}}, "does not cover method fbn"),
        ({"method": {"local_head": True}}, "method.local_head"),
        ({"train": {"augment": ["flip"], "balance": 0.5}}, "train.balance, train.augment"),
        ({"train": {"validation_fraction": 0.1}}, "train.validation_fraction"),
        ({"train": {"clip_norm": 0}}, "positive train.clip_norm"),
        ({"data": {"test_fraction": 0.2}}, "data.test_fraction"),
        ({"rounds": {"early_stopping_rounds": 3}}, "rounds.early_stopping_rounds"),
        ({"privacy": {"epsilon": 0}}, "privacy.epsilon"),
        ({"privacy": {"epsilon": 8, "delta": 0.5}}, "privacy.delta"),
        ({"privacy": {"delta": 1e-6}}, "set epsilon"),
        ({"privacy": {"epsilon": 8, "ranges": {"age": [0, 1]}}}, "'age' is not a numeric input"),
        ({"privacy": {"epsilon": 8, "ranges": {"age": [1, 1]}}}, "low below high"),
    ],
)
def test_key_outside_the_guarantee_is_refused(overrides, message):
    with pytest.raises(FedbnError, match=message):
        make_image_task(**{"privacy": {"epsilon": 8}} | overrides)


def test_table_needs_a_range_for_each_numeric_column():
    data = {"kind": "table", "features": ["age", "city", "pulse"], "categories": {"city": ["a", "b"]}}
    tables = {"data": data | {"classes": ["x", "y"]}, "model": {"name": "mlp"}}
    with pytest.raises(FedbnError, match=r"typical range of pulse in \[privacy\]"):
        parse_task(tables | {"privacy": {"epsilon": 8, "ranges": {"age": [20, 80]}}})


@pytest.mark.parametrize(
    ("model_table", "expected"),
    [
        ({}, ("group", "all")),
        ({"norm": "batch"}, ("batch", "all")),
        ({"name": "custom"}, ("batch", "all")),
        ({"pretrained": "weights.safetensors"}, ("batch", "head")),
        ({"pretrained": "weights.safetensors", "trainable": "tail"}, ("batch", "head")),
        ({"pretrained": "weights.safetensors", "trainable": "all"}, ("batch", "all")),
    ],
)
def test_model_defaults_are_the_same_after_a_manifest_round_trip(model_table, expected):
    task = make_image_task(model=model_table, privacy={"epsilon": 8})
    assert (task.model.norm, task.model.trainable_scope) == expected
    assert Manifest.from_bytes(Manifest(task, []).to_bytes()).task.model_dump() == task.model_dump()


def test_finished_run_is_extended_only_with_higher_epsilon(tmp_path):
    task = make_image_task(privacy={"epsilon": 8})
    checkpoints, state = run_store.start_run(tmp_path, task, None, None)
    state.metadata.version = task.rounds.count
    checkpoints.save(*to_checkpoint(state, state.manifest.to_bytes()))
    extended_task = task.with_overrides(rounds={"count": 6})
    with pytest.raises(FedbnError, match=r"has spent its privacy\.epsilon of 8"):
        run_store.resume_run(tmp_path, extended_task)
    with pytest.raises(FedbnError, match=r"privacy\.epsilon is 4"):
        run_store.resume_run(tmp_path, extended_task.with_overrides(privacy={"epsilon": 4}))
    _, state = run_store.resume_run(tmp_path, extended_task.with_overrides(privacy={"epsilon": 12}))
    assert (state.manifest.task.privacy.epsilon, state.final_version) == (12, 6)
