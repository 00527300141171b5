"""Any image model of the timm library, which is an optional dependency."""

from collections import OrderedDict

import torch
from torch import nn

from fedbn.config.data import DataConfig
from fedbn.errors import ModelError, require_modules, suggest_choice
from fedbn.models.layers import ImageNormalize, make_sequential


def build_timm_backbone(name: str, data: DataConfig) -> nn.Module:
    """Build timm's model `name` with random weights, after the input normalization of its checkpoint."""
    require_modules("timm", "timm")
    import timm

    if not timm.is_model(name):
        raise ModelError(f"model.name: timm has no model {name!r}, {suggest_choice(name, timm.list_models())}")
    try:
        backbone = timm.create_model(name, num_classes=data.output_size)
    except RuntimeError as error:
        raise ModelError(f"model.name: timm cannot build {name!r}: {error}") from error
    config = timm.data.resolve_model_data_config(backbone)
    image_size = list(data.input_shape[1:])
    if timm.get_pretrained_cfg_value(name, "fixed_input_size") and image_size != list(config["input_size"][1:]):
        raise ModelError(f"timm/{name} needs data.shape = {list(config['input_size'])}, not {list(data.input_shape)}")
    backbone = _convert_to_sequential(backbone, torch.randn(1, 3, *image_size))
    return make_sequential(scaler=ImageNormalize(config["mean"], config["std"]), backbone=backbone)


@torch.no_grad()
def _convert_to_sequential(backbone: nn.Module, inputs: torch.Tensor) -> nn.Module:
    """Return a Sequential of the children of `backbone` if it computes the same outputs, and `backbone` otherwise.

    Only a Sequential can be split into a frozen trunk, whose outputs are cached, and the layers that are trained.
    """
    sequential = nn.Sequential(OrderedDict(backbone.named_children()))
    backbone.eval()
    try:
        has_same_tensors = sequential.state_dict().keys() == backbone.state_dict().keys()
        is_equivalent = has_same_tensors and torch.equal(sequential(inputs), backbone(inputs))
    except (RuntimeError, TypeError, ValueError, AssertionError):  # `forward` does more than call each child once
        is_equivalent = False
    return (sequential if is_equivalent else backbone).train()
