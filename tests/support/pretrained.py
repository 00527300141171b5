"""A small convolutional network with a checkpoint, for transfer learning without a download."""

import torch
from safetensors.torch import save_file
from torch import nn

from tests.support.tasks import make_image_task
from tests.support.trainers import make_stripe_dataset, read_all_tensors


def make_backbone(class_count=3):
    """Return a model whose tail is block 3, and whose head is layer 6."""
    blocks = [
        nn.Sequential(nn.Conv2d(in_channels, 12, 3, padding=1, bias=False), nn.BatchNorm2d(12), nn.ReLU())
        for in_channels in (1, 12, 12, 12)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, class_count))


def make_pretrained_task(directory, *, trainable="tail", **overrides):
    """Write a checkpoint of `make_backbone` with 5 classes and realistic statistics, and return a task that uses it."""
    torch.manual_seed(0)
    model = make_backbone(5)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
    model(read_all_tensors(make_stripe_dataset("source").train)[0].float())
    path = directory / "backbone.safetensors"
    save_file(model.state_dict(), path)
    model_table = {"name": "custom", "pretrained": str(path), "trainable": trainable}
    return make_image_task(model=model_table, rounds={"count": 3}).with_overrides(**overrides)
