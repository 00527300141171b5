import numpy as np
import pytest
import torch

from edge_client.data.load import load_data
from edge_client.training.accelerator import Accelerator
from edge_client.training.model_runner import ModelRunner
from edge_client.training.trunk import Trunk
from fedbn.config.data import DataConfig
from firmware_profiles.detect import resolve_profile
from tests.support.data_loading import write_file
from tests.support.detection import DATA_TABLE, format_yolo, write_scene


def make_identity_layer(*, is_trainable):
    layer = torch.nn.Conv2d(3, 3, 1, bias=False)
    torch.nn.init.dirac_(layer.weight)
    return layer.requires_grad_(is_trainable)


@pytest.mark.parametrize("is_cached", [False, True])
def test_augmented_target_covers_augmented_object(tmp_path, is_cached):
    objects = [("red", (4, 10, 34, 40))]
    write_scene(tmp_path / "a.png", objects)
    write_file(tmp_path / "a.txt", format_yolo(objects))
    config, names = DataConfig(**DATA_TABLE), ("flip", "warp")
    model = torch.nn.Sequential(make_identity_layer(is_trainable=False), make_identity_layer(is_trainable=True))
    runner = ModelRunner(model, config.get_modality(), Accelerator(resolve_profile("generic"), "fp32"), lambda: None)
    trunk = Trunk(runner, tmp_path, is_enabled=is_cached)
    dataset = trunk.transform(load_data(config, tmp_path).train, names, is_cached=True)

    torch.manual_seed(0)
    images, targets = trunk.load_augmented_batch(dataset, np.zeros(60, int), names, np.random.default_rng(0))

    assert not targets[:, 1:].any()
    is_object = targets[:, 0, 4] == 1
    assert len(targets[is_object].unique(dim=0)) > 10 and (targets[:, 0, 0] > 0.5).any()
    for pixels, boxes in zip(images[is_object], targets[is_object], strict=True):
        rows, columns = np.nonzero(pixels[0].numpy() > 170)
        expected = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert (64 * boxes[0, :4]).tolist() == pytest.approx(expected, abs=1.5)
