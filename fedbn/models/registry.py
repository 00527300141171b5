"""The registry of built-in models, keyed by `model.name`. Does not import torch."""

import re
from dataclasses import dataclass

from fedbn.config.data import DataConfig
from fedbn.config.model import TIMM_PREFIX, ModelConfig
from fedbn.errors import FedbnError, suggest_choice

# Excludes timm's "hf-hub:" and "local-dir:" prefixes, with which a task could make a client download or read files.
_TIMM_NAME_PATTERN = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class ModelEntry:
    modality: str
    builder: str  # MODULE:FUNCTION, relative to `fedbn.models.architectures`
    has_sequence_output: bool = False  # one output vector per input position instead of one per sample
    is_backbone: bool = False  # has the feature maps that a detection head needs
    detects_anomalies: bool = False

    def supports_data(self, data: DataConfig) -> bool:
        if self.detects_anomalies != data.get_task_type().detects_anomalies and not self.is_backbone:
            return False
        if data.get_task_type().has_box_targets:
            return self.is_backbone
        return self.modality == data.kind and self.has_sequence_output == (len(data.output_shape) > 1)


BUILT_IN_MODELS = {
    "cnn-small": ModelEntry("image", "convnets:build_cnn_small"),
    "fedbn-digits": ModelEntry("image", "convnets:build_fedbn_digits"),
    "vgg11": ModelEntry("image", "convnets:build_vgg11"),
    "alexnet": ModelEntry("image", "convnets:build_alexnet"),
    "resnet18": ModelEntry("image", "resnet:build_resnet18", is_backbone=True),
    "mobilenet-v2": ModelEntry("image", "mobilenet:build_mobilenet_v2", is_backbone=True),
    "cnn-1d": ModelEntry("series", "cnn_1d:build_cnn_1d"),
    "audio-cnn": ModelEntry("audio", "audio_cnn:build_audio_cnn"),
    "mlp": ModelEntry("table", "mlp:build_mlp"),
    "bag-of-words": ModelEntry("text", "bag_of_words:build_bag_of_words"),
    "transformer": ModelEntry("text", "transformer:build_transformer"),
    "lstm": ModelEntry("text", "lstm:build_lstm", has_sequence_output=True),
    **{
        f"autoencoder-{kind}": ModelEntry(kind, "anomaly_detector:build_autoencoder", detects_anomalies=True)
        for kind in ("series", "table", "audio")
    },
}


def list_models(data: DataConfig) -> list[str]:
    """Return the names of the built-in models that support `data`. The first one is the default."""
    return [name for name, entry in BUILT_IN_MODELS.items() if entry.supports_data(data)]


def validate_model_config(config: ModelConfig, data: DataConfig) -> None:
    """Raise `FedbnError` unless `config.name` is a custom model, or a built-in or timm model that supports `data`."""
    if config.is_transfer_learning and config.norm != "batch":
        raise FedbnError(f"model.norm: {config.norm!r} would discard the pretrained BatchNorm layers: remove the key")
    if config.is_custom:
        return
    entry = BUILT_IN_MODELS.get(config.name)
    if config.name.startswith(TIMM_PREFIX):
        if not _TIMM_NAME_PATTERN.fullmatch(config.name.removeprefix(TIMM_PREFIX)):
            raise FedbnError(f"model.name: expected timm/NAME, such as timm/resnet50.a1_in1k, not {config.name!r:.80}")
        entry = BUILT_IN_MODELS["resnet18"]  # every timm model supports the same data as this one
    if entry is None:
        hint = suggest_choice(config.name, BUILT_IN_MODELS)
        raise FedbnError(f"model.name: {config.name!r} is not a built-in model, {hint}")
    if not entry.supports_data(data):
        raise FedbnError(
            f"model.name: {config.name} is for {entry.modality} data with one "
            f"{'anomaly score' if entry.detects_anomalies else 'prediction'} per "
            f"{'position' if entry.has_sequence_output else 'sample'}; "
            f"for this task use {', '.join(list_models(data)) or 'a custom model'}"
        )
