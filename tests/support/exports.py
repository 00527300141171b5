"""Export helpers, and a classifier trained on scikit-learn's digits."""

import copy
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits

from edge_client.data.datasets import ArrayDataset
from export.conversion.pipeline import export_module
from export.metadata import Provenance
from fedbn.model_factory import build_model
from fedbn.models.introspection import find_tracking_batch_norms
from fedbn.task import parse_task
from firmware_profiles.detect import resolve_profile

DIGITS_TASK = parse_task(
    {"data": {"kind": "image", "shape": [1, 8, 8], "classes": list("0123456789")}, "model": {"name": "cnn-small"}}
)
TRAIN_SAMPLE_COUNT = 800


def export_test_model(model, data_config, path, *, profile="generic", round_number=1, **options):
    provenance = Provenance("a", "default", "0", round_number)
    return export_module(model.eval(), data_config, path, provenance, resolve_profile(profile), **options)


@torch.no_grad()
def randomize_batch_norms(model):
    """Randomize the BatchNorm tensors of `model`. A new layer is the identity, which would hide a folding error."""
    rng = torch.Generator().manual_seed(0)
    for layer in find_tracking_batch_norms(model).values():
        for tensor, low in ((layer.running_mean, -0.5), (layer.running_var, 0.5), (layer.weight, 0.5), (layer.bias, 0)):
            if tensor is not None:
                tensor.uniform_(low, low + 1, generator=rng)
    return model.eval()


@torch.no_grad()
def run_pytorch(model, inputs):
    return model(torch.from_numpy(inputs)).numpy()


@cache
def load_digit_splits():
    """Return the training dataset, the test images and the test labels."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] * 15).astype(np.float32), digits.target[order]
    train_dataset = ArrayDataset(images[:TRAIN_SAMPLE_COUNT], labels[:TRAIN_SAMPLE_COUNT])
    return train_dataset, images[TRAIN_SAMPLE_COUNT:], labels[TRAIN_SAMPLE_COUNT:]


@cache
def _train_digit_classifier():
    model = build_model(DIGITS_TASK)
    images, labels = map(torch.from_numpy, load_digit_splits()[0].get_batch(np.arange(TRAIN_SAMPLE_COUNT)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for indices in torch.arange(TRAIN_SAMPLE_COUNT).repeat(4).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[indices]), labels[indices]).backward()
        optimizer.step()
    return model.eval()


def get_digit_classifier():
    return copy.deepcopy(_train_digit_classifier())


def export_digit_classifier(path, **options):
    return export_test_model(get_digit_classifier(), DIGITS_TASK.data, path, dataset=load_digit_splits()[0], **options)


def apply_fog(images):
    return 0.3 * images + 150


def get_correct_mask(predictor, images, labels):
    """Pass `images` to `predictor` one at a time, and return whether each prediction equals its label."""
    return np.array([predictor.logits(image[None]).argmax() for image in images]) == labels
