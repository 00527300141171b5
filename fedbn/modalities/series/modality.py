"""Time series: float32 windows [channels, steps] of sensor readings."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedbn.errors import FedbnError
from fedbn.modalities.base import Augmentation, Modality
from fedbn.modalities.series.augment import apply_random_equalizer, apply_random_shift
from fedbn.modalities.series.decoder import SeriesDecoder


class SeriesModality(Modality):
    name = "series"
    decoder_class = SeriesDecoder
    shape_axes = ("channels", "steps")
    config_keys = ("features", "stride")
    defaults: ClassVar[Mapping[str, Any]] = {
        "weight_decay": 3e-3,
        "norm_lr_scale": 3,
        "server_momentum": 0.5,
        "augment": ("shift",),
        "missing_class_augment": ("restyle",),
        "missing_class_margin_fraction": 0.4,
    }
    augmentations: ClassVar[Mapping[str, Augmentation]] = {
        "shift": apply_random_shift,
        "restyle": apply_random_equalizer,
    }
    style_augmentations = ("restyle",)
    is_time_ordered = True

    @property
    def measurement_names(self) -> list[str | None]:
        return [*self.input_columns] or [f"channel {index}" for index in range(self.input_shape[0])]

    def validate_config(self) -> None:
        super().validate_config()
        column_count, channel_count = len(self.input_columns), self.input_shape[0]
        if column_count not in (0, channel_count):
            raise FedbnError(f"features names {column_count} columns, but shape has {channel_count} channels")
