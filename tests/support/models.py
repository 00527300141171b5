"""A [data] table and inputs for each built-in model, and a model with tied and misleadingly named tensors."""

import numpy as np
import torch
from torch import nn

from fedbn.models.registry import BUILT_IN_MODELS

CLASSES = {"classes": ["x", "y", "z"]}
DATA_TABLES = {
    "image": {"kind": "image", "shape": [3, 33, 40], **CLASSES},
    "series": {"kind": "series", "shape": [2, 100], **CLASSES},
    "table": {"kind": "table", "features": list("abcd"), **CLASSES},
    "text": {"kind": "text", "shape": [9], **CLASSES},
    "audio": {"kind": "audio", "shape": [2000], "sample_rate": 8000, **CLASSES},
    "next-word": {"kind": "text", "shape": [9], "vocabulary": list("abcdefgh")},
}


def get_data_table(model_name):
    entry = BUILT_IN_MODELS[model_name]
    if entry.detects_anomalies:
        return DATA_TABLES[entry.modality] | {"classes": [], "task_type": "anomaly_detection"}
    return DATA_TABLES["next-word" if entry.has_sequence_output else entry.modality]


def make_random_inputs(data, sample_count):
    rng, shape = np.random.default_rng(100 + sample_count), (sample_count, *data.input_shape)
    if data.kind == "text":
        return rng.integers(1, 8, shape) * (np.arange(shape[1]) < rng.integers(2, 9, (sample_count, 1)))
    return rng.uniform(0, 255 if data.kind == "image" else 3, shape).astype(np.float32)


class BatchNormSubclass(nn.BatchNorm1d):
    pass


class TiedWeightsModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.subnet = nn.Conv1d(1, 4, 4)
        self.downsample = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.features = nn.Sequential(nn.Sequential(nn.Linear(4, 4), BatchNormSubclass(4)))
        self.bn_named_linear = nn.Linear(4, 4)
        self.bn_named_linear.weight = self.downsample[0].weight
        self.non_affine_norm = nn.BatchNorm1d(4, affine=False)
        self.instance = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
        self.head = nn.Linear(4, 3)
        # These come first in the state_dict, so the BatchNorm tensors that they are tied to get their names.
        self.tied_weight = self.downsample[1].weight
        self.register_buffer("tied_buffer", self.non_affine_norm.running_mean)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        self.empty_1 = nn.Parameter(torch.empty(0, 3))
        self.empty_2 = nn.Parameter(torch.empty(0, 3))
        self.order = nn.Parameter(torch.arange(4), requires_grad=False)
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("offset", torch.zeros(4))

    def forward(self, x):
        x = self.subnet(x[:, None]).flatten(1)
        x = self.non_affine_norm(self.bn_named_linear(self.features(self.downsample(x).relu())))
        return self.head(x[:, self.order]) * self.temperature
