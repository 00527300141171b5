"""Builds the built-in models."""

from importlib import import_module
from typing import Any

from torch import nn

from fedbn.config.data import DataConfig
from fedbn.config.model import TIMM_PREFIX
from fedbn.models.architectures.anomaly_detector import build_image_detector, find_anomaly_head
from fedbn.models.architectures.detector import build_detector
from fedbn.models.architectures.timm_backbone import build_timm_backbone
from fedbn.models.pretrained import persist_normalization
from fedbn.models.registry import BUILT_IN_MODELS
from fedbn.models.target_scaler import create_target_scaler


def build_built_in_model(name: str, data: DataConfig, *, is_pretrained: bool = False) -> nn.Module:
    """Build timm/NAME, or the entry `name` of `BUILT_IN_MODELS`, for the input and output shapes of `data`.

    The weights are random. With `is_pretrained`, the `state_dict` also contains the input normalization.
    """
    model: Any
    if name.startswith(TIMM_PREFIX):
        model = build_timm_backbone(name.removeprefix(TIMM_PREFIX), data)
    else:
        module_name, function_name = BUILT_IN_MODELS[name].builder.split(":")
        model = getattr(import_module(f"fedbn.models.architectures.{module_name}"), function_name)(data)
    if data.get_task_type().has_box_targets:
        model = build_detector(model, data)
    elif data.get_task_type().detects_anomalies and find_anomaly_head(model) is None:
        model = build_image_detector(model, data)
    if is_pretrained:
        persist_normalization(model)
    if data.get_task_type().has_continuous_targets:
        model.units = create_target_scaler(data)
        model.loss = model.units.compute_loss
    return model
