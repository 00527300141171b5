"""The contract of every registered modality, and an example of adding one."""

import subprocess
import sys
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import nn

from edge_client.data.load import load_data
from edge_client.training.trainer import Trainer
from export import Predictor
from export.conversion.pipeline import export_module
from export.metadata import Provenance
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.modalities.base import Modality
from fedbn.modalities.decoder import Decoder, Sample
from fedbn.modalities.registry import MODALITIES, get_modality_class
from fedbn.task import parse_task
from firmware_profiles.detect import resolve_profile
from tests.support.data_loading import read_all_arrays, write_file

INPUT_KEYS = {
    "image": {"shape": [3, 8, 6]},
    "series": {"shape": [2, 32]},
    "table": {"features": ["x", "y"], "categories": {"y": ["north", "south"]}},
    "text": {"shape": [12]},
    "audio": {"shape": [800], "sample_rate": 8000},
}


@pytest.fixture(params=MODALITIES)
def config(request):
    return DataConfig(kind=request.param, classes=["a", "b"], **INPUT_KEYS[request.param])


def test_dummy_inputs_are_valid_decoder_inputs(config):
    inputs = config.get_modality().make_dummy_inputs(3)
    assert (inputs.shape, inputs.dtype) == ((3, *config.input_shape), config.input_dtype)
    np.testing.assert_array_equal(config.create_decoder().convert_sample(inputs[0]), inputs[0])


def test_storage_dtype_round_trips_through_load_data(config, tmp_path):
    modality = config.get_modality()
    inputs = modality.make_dummy_inputs(2).astype(modality.storage_dtype)
    np.savez(tmp_path / "data.npz", x_train=inputs, y_train=["b", "a"])
    actual_inputs, targets = read_all_arrays(load_data(config, tmp_path / "data.npz").train)
    np.testing.assert_array_equal(actual_inputs, inputs, strict=True)
    assert targets.tolist() == [1, 0]


def test_defaults_are_applied_to_hyperparameters(config):
    hyperparameters = parse_task({"data": config.model_dump(), "model": {"name": "custom"}}).hyperparameters
    defaults = config.get_modality().defaults
    assert {key: getattr(hyperparameters, key) for key in defaults} == defaults


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, modality in MODALITIES.items() for name in modality.augmentations]
)
def test_augmentation_returns_changed_copy_with_same_shape_and_dtype(kind, name):
    torch.manual_seed(0)
    modality = DataConfig(kind=kind, classes=["a", "b"], **INPUT_KEYS[kind]).get_modality()
    batch = torch.from_numpy(modality.make_dummy_inputs(16))
    augmented = modality.augment_batch(batch, [name])
    assert (augmented.shape, augmented.dtype) == (batch.shape, batch.dtype)
    assert not torch.allclose(augmented, batch, atol=0.01)
    np.testing.assert_array_equal(batch, modality.make_dummy_inputs(16))


def test_registries_import_neither_torch_nor_pydantic():
    code = "import sys, fedbn.modalities.registry; print({'torch', 'pandas', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_registry_rejects_unknown_name():
    with pytest.raises(FedbnError, match="did you mean 'image'"):
        get_modality_class("images")


class BitStringDecoder(Decoder):
    """Decodes each line, such as "0110", to one sample."""

    suffixes = (".bits",)

    def _decode_lines(self, lines, source, report, for_training):
        for line_number, line in enumerate(lines, 1):
            location = f"{source}, line {line_number}"
            yield Sample(location, self._decode_array(np.array(list(line.strip()), int), location))

    def _decode_array(self, array, location):
        return self._convert_to_float32(array, location)


class BitStringModality(Modality):
    name = "bits"
    decoder_class = BitStringDecoder
    shape_axes = ("bits",)
    defaults: ClassVar = {"min_steps": 50, "augment": ("reverse",)}
    augmentations: ClassVar = {"reverse": lambda batch: batch.flip(1)}


def test_new_modality_trains_exports_and_predicts_after_one_registry_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(MODALITIES, BitStringModality.name, BitStringModality)
    task = parse_task(
        {
            "data": {"kind": "bits", "shape": [4], "classes": ["left", "right"]},
            "model": {"name": "custom"},
            "method": {"name": "local"},
            "rounds": {"count": 1},
        }
    )
    write_file(tmp_path / "data" / "left" / "a.bits", "1100\n1000\n")
    write_file(tmp_path / "data" / "right" / "a.bits", "0011\n0001\n")
    trainer = Trainer(task, load_data(task.data, tmp_path / "data"), client_id="a", model=nn.Linear(4, 2))
    assert trainer.train_round(1, {}).step_count == 50

    model_path = tmp_path / "model.onnx"
    provenance, profile = Provenance("a", "default", "0", 1), resolve_profile("generic")
    export_module(trainer.model, task.data, model_path, provenance, profile, bn="frozen", precision="fp32")
    # The augmentation reversed every training sample, so the model has learned the opposite labels.
    predictions = Predictor(model_path).predict_lines(["1100", "0011"])
    assert [prediction.label for prediction in predictions] == ["right", "left"]
