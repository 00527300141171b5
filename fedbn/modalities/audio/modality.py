"""Sound: float32 windows [samples] of one channel at `data.sample_rate`, with a full scale of 1."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedbn.errors import FedbnError
from fedbn.modalities.audio.augment import add_random_noise, apply_random_gain, apply_random_shift
from fedbn.modalities.audio.decoder import AudioDecoder
from fedbn.modalities.base import Augmentation, Modality
from fedbn.readers.limits import MAX_MODEL_SAMPLE_RATE, MIN_SAMPLE_RATE

_MIN_WINDOW_S = 0.1


class AudioModality(Modality):
    name = "audio"
    decoder_class = AudioDecoder
    shape_axes = ("samples",)
    config_keys = ("sample_rate", "stride")
    defaults: ClassVar[Mapping[str, Any]] = {
        "batch_size": 16,
        "weight_decay": 3e-3,
        "server_momentum": 0.5,
        "label_smoothing": 0.1,
        "augment": ("shift", "gain", "noise"),
    }
    augmentations: ClassVar[Mapping[str, Augmentation]] = {
        "shift": apply_random_shift,
        "gain": apply_random_gain,
        "noise": add_random_noise,
    }

    @property
    def input_columns(self) -> list[str]:
        return []

    def validate_config(self) -> None:
        super().validate_config()
        sample_rate, (length,) = self.table.get("sample_rate"), self.input_shape
        if sample_rate is None or not MIN_SAMPLE_RATE <= sample_rate <= MAX_MODEL_SAMPLE_RATE:
            raise FedbnError(
                f"kind audio needs a sample_rate of {MIN_SAMPLE_RATE:,} to {MAX_MODEL_SAMPLE_RATE:,} Hz, "
                f"such as sample_rate = 16000{'' if sample_rate is None else f', not {sample_rate}'}"
            )
        if length < _MIN_WINDOW_S * sample_rate:
            raise FedbnError(
                f"shape counts samples, and [{length}] is under {_MIN_WINDOW_S} s at {sample_rate:,} Hz: "
                f"use shape = [{sample_rate}] for windows of one second"
            )
