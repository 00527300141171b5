import numpy as np
import pytest

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.training.trainer import Trainer
from fedbn.task import parse_task

LABELS = np.arange(120) % 2


def make_images(signal):
    """Return images with a bright bar, whose classes differ in `signal`."""
    rng = np.random.default_rng(0)
    images = rng.normal(90, 4, (len(LABELS), 3, 32, 32))
    for image, label in zip(images, LABELS, strict=True):
        column = 12 + (label if signal == "position" else rng.integers(-3, 4))
        bar = image.transpose(0, 2, 1) if signal == "orientation" and label else image
        bar[:, 6:26, column : column + 6] += 100
        image += 12 * label * (signal == "brightness")
    return images.astype(np.uint8)


def get_augmentations(inputs, labels=LABELS, classes="xy", **train_table):
    kind, model = ("image", "cnn-small") if inputs.ndim == 4 else ("series", "cnn-1d")
    data_table = {"kind": kind, "shape": inputs.shape[1:], "classes": list(classes)}
    task = parse_task({"data": data_table, "model": {"name": model}, "train": train_table})
    return set(Trainer(task, DatasetSplits(ArrayDataset(inputs, labels)), client_id="a").augmentations)


@pytest.mark.parametrize(
    ("signal", "expected"), [("orientation", set()), ("position", {"warp"}), ("brightness", {"light"})]
)
def test_screen_disables_only_augmentation_that_erases_signal(signal, expected):
    assert {"warp", "light", "restyle"} - get_augmentations(make_images(signal)) == expected


def test_screen_keeps_explicit_augmentations():
    assert get_augmentations(make_images("position"), augment=["warp"]) == {"warp"}


def test_screen_disables_all_augmentations_for_single_class():
    assert not get_augmentations(make_images("orientation"), 0 * LABELS)


@pytest.mark.parametrize(("signal", "expected"), [("frequency", {"shift", "restyle"}), ("amplitude", {"shift"})])
def test_screen_disables_equalizer_when_classes_differ_in_amplitude(signal, expected):
    rng = np.random.default_rng(0)
    windows = rng.normal(size=(len(LABELS), 1, 1024))
    if signal == "amplitude":
        windows *= 1 + 0.2 * LABELS[:, None, None]
    else:
        windows += 4 * np.sin((0.3 + LABELS[:, None, None]) * np.arange(1024) + rng.uniform(0, 7, (len(LABELS), 1, 1)))
    assert get_augmentations(windows.astype(np.float32), classes="xyz") == expected
