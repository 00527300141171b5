"""Pretrained backbones through the production round logic."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

from coordinator.state.initial_weights import build_initial_weights
from edge_client.data import feature_cache
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.training.trainer import Trainer
from export import Predictor, export_model
from fedbn.errors import FedbnError
from fedbn.model_factory import build_model
from fedbn.models.pretrained_draft import draft_pretrained_tables
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.pretrained import make_backbone, make_pretrained_task
from tests.support.trainers import get_changed_names, make_stripe_dataset

LOSSLESS = {"codec": "lossless"}


def keep_classes(splits, classes):
    inputs, targets = splits.train.get_batch(np.arange(len(splits.train)))
    is_kept = np.isin(targets, classes)
    return DatasetSplits(ArrayDataset(inputs[is_kept], targets[is_kept]), splits.test)


def make_clients():
    return {client_id: make_stripe_dataset(client_id) for client_id in "ab"}


def make_photo_task(**model_table):
    return parse_task({"data": {"kind": "image", "shape": [3, 64, 64], "classes": ["x", "y"]}, "model": model_table})


@pytest.mark.parametrize(
    ("trainable", "expected_layers"), [("head", set()), ("tail", {"3"}), ("all", {"0", "1", "2", "3"})]
)
def test_run_changes_only_trainable_layers_and_no_statistics(tmp_path, trainable, expected_layers):
    task = make_pretrained_task(tmp_path, trainable=trainable, wire=LOSSLESS)
    result = run_simulation(task, make_clients(), model=make_backbone)
    checkpoint = {name: array for name, array in load_file(task.model.pretrained).items() if name[0] != "6"}
    changed_names = get_changed_names(checkpoint, result.trainers["a"].get_tensors())
    float_names = {name for name in changed_names if not name.endswith("num_batches_tracked")}
    assert {name[0] for name in float_names} == expected_layers
    assert not any("running" in name for name in float_names)
    assert result.shared_tensors.keys() == {"6.weight", "6.bias", *(f"{layer}.0.weight" for layer in expected_layers)}


def test_closed_form_head_recognizes_classes_that_each_site_lacks(tmp_path):
    task = make_pretrained_task(tmp_path, rounds={"count": 1})
    data = {client_id: keep_classes(make_stripe_dataset("a"), [index]) for index, client_id in enumerate("xyz")}
    result = run_simulation(task, data, model=make_backbone)
    assert min(metrics["accuracy"] for metrics in result.metrics.values()) > 90
    assert result.trainers["x"].missing_classes == list(task.data.classes[1:])


def test_local_method_solves_its_own_head(tmp_path):
    task = make_pretrained_task(tmp_path, rounds={"count": 1}, method={"name": "local"}, train={"lr": 1e-9})
    assert run_simulation(task, make_clients(), model=make_backbone).metrics["a"]["accuracy"] > 90


@pytest.mark.parametrize(("augment", "view_count"), [([], 1), (["flip"], 4)])
def test_trunk_runs_once_per_view_and_cache_budget_does_not_change_result(tmp_path, monkeypatch, augment, view_count):
    task = make_pretrained_task(tmp_path, train={"augment": augment, "epochs": 10})
    manifest, weights = build_initial_weights(task, make_backbone)

    def train():
        trainer = Trainer(task, make_stripe_dataset("a"), client_id="a", model=make_backbone, cache_directory=tmp_path)
        trainer.restore_local_state(manifest.pretrained)
        batch_sizes = []
        trainer.model[0][0].register_forward_hook(lambda layer, inputs, outputs: batch_sizes.append(len(outputs)))
        trainer.train_round(2, weights)
        return trainer.get_tensors(), sum(batch_sizes)

    cached_tensors, cached_count = train()
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 0)
    uncached_tensors, uncached_count = train()
    assert 0.9 * 40 * view_count <= cached_count <= 40 * view_count
    assert uncached_count == 400
    assert not get_changed_names(cached_tensors, uncached_tensors)


@pytest.mark.parametrize(("classes", "is_adapted"), [([0, 1, 2], True), ([0, 1], False)])
def test_late_joiner_adapts_to_dark_images_only_when_it_has_every_class(tmp_path, classes, is_adapted):
    dark = make_stripe_dataset("a", 120)
    dark = DatasetSplits(*(ArrayDataset(split.inputs // 2, split.targets) for split in (dark.train, dark.test)))
    late_joiners = {
        "labeled": keep_classes(dark, classes),
        "unlabeled": DatasetSplits(ArrayDataset(dark.train.inputs), dark.test),
    }
    result = run_simulation(
        make_pretrained_task(tmp_path), make_clients(), model=make_backbone, late_joiners=late_joiners
    )
    changed_names = get_changed_names(*(result.trainers[name].get_tensors() for name in late_joiners))
    if is_adapted:
        assert result.metrics["labeled"]["accuracy"] > result.metrics["unlabeled"]["accuracy"] + 10
    else:
        assert changed_names <= {"6.bias"}


def test_manifest_contains_checkpoint_normalization(tmp_path):
    source = build_model(make_photo_task(name="mobilenet-v2"))
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3}}))
    task = make_photo_task(name="mobilenet-v2", pretrained=str(tmp_path / "model.safetensors"))
    manifest, _ = build_initial_weights(task)
    np.testing.assert_allclose(manifest.pretrained["scaler.offset"].ravel(), [-2] * 3)
    np.testing.assert_allclose(manifest.pretrained["scaler.gain"].ravel(), [4 / 255] * 3, rtol=1e-6)


def test_drafted_task_downloads_backbone_trains_and_exports(tmp_path):
    tables = draft_pretrained_tables(64, 96, 3)
    tables["data"] |= {"kind": "image", "classes": ["horizontal", "vertical"]}
    task = parse_task(tables).with_overrides(rounds={"count": 2}, train={"min_steps": 1})
    rng = np.random.default_rng(0)

    def make_images(count):
        rows, columns = np.mgrid[: task.data.shape[1], : task.data.shape[2]]
        targets = np.arange(count) % 2
        stripes = np.stack([(columns if target else rows) // rng.integers(5, 12) % 2 for target in targets])
        return ArrayDataset((stripes[:, None] * rng.integers(100, 256, (count, 3, 1, 1))).astype(np.uint8), targets)

    run_simulation(task, {client_id: DatasetSplits(make_images(6)) for client_id in "ab"}, state_dir=tmp_path)
    predictor = Predictor(export_model("a", tmp_path / "a.onnx", state_dir=tmp_path).path)
    labels = [predictor.predict(image.transpose(1, 2, 0)).label for image in make_images(6).inputs]
    assert labels == ["horizontal", "vertical"] * 3


def test_timm_backbone_matches_timm_and_freezes_its_trunk(tmp_path):
    import timm

    source = timm.create_model("mobilenetv3_small_050", num_classes=2).eval()
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    task = make_photo_task(name="timm/mobilenetv3_small_050", pretrained=str(tmp_path / "model.safetensors"))
    manifest, weights = build_initial_weights(task.with_overrides(wire=LOSSLESS))
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 64, 64), np.uint8)
    trainer = Trainer(task, DatasetSplits(ArrayDataset(images, np.arange(4) % 2)), client_id="a")
    trainer.restore_local_state(manifest.pretrained | weights)
    mean, std = (torch.tensor(source.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    inputs = torch.tensor(images).float()
    torch.testing.assert_close(trainer.model.eval()(inputs), source((inputs / 255 - mean) / std), rtol=1e-3, atol=1e-9)
    assert "backbone.conv_stem.weight" not in weights
    assert "backbone.conv_head.weight" in weights


@pytest.mark.parametrize(
    ("model_table", "method", "message"),
    [
        ({"name": "resnet18", "trainable": "head"}, "fedbn", "would freeze random weights"),
        ({"name": "resnet18", "pretrained": "absent.pt"}, "fedbn", "absent.pt is not a file"),
        ({"name": "cnn-small", "pretrained": "a.pt"}, "fedwon", "replaces the BatchNorm statistics"),
        ({"name": "resnet18", "pretrained": "a.pt", "norm": "group"}, "fedbn", "would discard the pretrained"),
        ({"name": "timm/../a"}, "fedbn", "expected timm/NAME"),
    ],
)
def test_invalid_transfer_task_is_refused(model_table, method, message):
    with pytest.raises(FedbnError, match=message):
        build_initial_weights(make_photo_task(**model_table).with_overrides(method={"name": method}))


def test_failed_download_names_alternatives(monkeypatch):
    def fail_download(*args):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(FedbnError, match=r"cannot download .* --init FILE.* \"cnn-small\""):
        build_initial_weights(make_photo_task(name="mobilenet-v2", pretrained="timm/mobilenetv2_100.ra_in1k"))
