"""Small models and datasets, for which a test can compute the expected result independently."""

import zlib
from functools import partial

import numpy as np
import torch
from torch import nn

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from edge_client.training.trainer import Trainer
from fedbn.task import parse_task
from firmware_profiles.detect import resolve_profile
from tests.support.tasks import make_stripe_images

PLAIN_SGD = {
    "epochs": 1,
    "min_steps": 1,
    "batch_size": 1000,
    "optimizer": "sgd",
    "lr": 0.1,
    "norm_lr_scale": 1,
    "head_lr_scale": 1,
    "momentum": 0,
    "weight_decay": 0,
    "schedule": "constant",
    "clip_norm": 0,
    "label_smoothing": 0,
    "balance": 0,
    "augment": [],
}


def make_sgd_task(method="fedbn", **overrides):
    """Return a task with full-batch SGD and weighted averaging, on four features and three classes."""
    tables = {
        "data": {"kind": "table", "features": list("abcd"), "classes": list("xyz")},
        "model": {"name": "custom"},
        "method": {"name": method, "server_momentum": 0, "server_whitening": 0, "server_lr": 1},
        "train": PLAIN_SGD,
        "rounds": {"count": 4},
        "wire": {"codec": "lossless"},
    }
    return parse_task(tables).with_overrides(**overrides)


def with_method_options(task, **options):
    return task.with_overrides(method=options)


def make_mlp():
    """Return a model whose tensors 0.* are the body, 1.* are BatchNorm and 3.* are the head."""
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))


def make_table_dataset(client_id, sample_count=24):
    """Return rows whose class is the argmax of the first three features. `client_id` seeds a gain and an offset."""
    rng = np.random.default_rng(zlib.crc32(client_id.encode()))
    features = rng.normal(size=(sample_count, 4))
    shifted_features = features * rng.uniform(0.5, 2) + rng.normal(size=4)
    return DatasetSplits(ArrayDataset(shifted_features.astype(np.float32), features[:, :3].argmax(1)))


def make_client_datasets(**sample_counts):
    return {client_id: make_table_dataset(client_id, count) for client_id, count in sample_counts.items()}


def make_stripe_dataset(client_id, sample_count=40):
    arrays = make_stripe_images(client_id, sample_count)
    return DatasetSplits(
        *(ArrayDataset(arrays[f"x_{split}"][:, None], arrays[f"y_{split}"]) for split in ("train", "test"))
    )


def make_trainer(task, client_id="a", data=None, model=make_mlp, **kwargs):
    return Trainer(task, data or make_table_dataset(client_id), client_id=client_id, model=model, **kwargs)


def make_trainer_factory(device, precision="fp32"):
    overrides = {"training_device": device, "training_precision": precision, "max_threads": 1}
    return partial(Trainer, profile=resolve_profile("generic").model_copy(update=overrides))


def copy_tensors(tensors):
    return {name: tensor.copy() for name, tensor in tensors.items()}


def get_shared_tensors(trainer):
    tensors = trainer.get_tensors()
    return {
        tensor.name: tensors[tensor.name].copy() for tensor in trainer.signature if trainer.method.is_shared(tensor)
    }


def get_changed_names(before, after):
    return {name for name in before if not np.array_equal(before[name], after[name])}


def read_all_tensors(dataset):
    """Return all inputs and all targets of `dataset`, as two torch tensors."""
    return tuple(map(torch.from_numpy, dataset.get_batch(np.arange(len(dataset)))))
