"""Images: float32 [channels, height, width] with values from 0 to 255."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fedbn.errors import FedbnError
from fedbn.modalities.base import Augmentation, Modality
from fedbn.modalities.image.augment import apply_color_jitter, apply_rand_conv, apply_random_affine, apply_random_flip
from fedbn.modalities.image.decoder import ImageDecoder


class ImageModality(Modality):
    name = "image"
    decoder_class = ImageDecoder
    shape_axes = ("channels", "height", "width")
    config_keys = ("pixel_range",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "min_steps": 20,
        "batch_size": 16,
        "small_dataset_weight_decay": 0.012,
        # Half precision represents every pixel value exactly, but would round a sensor reading of 1,013 to 1,012.
        "precision": "profile",
        "late_joiner_epochs": 40,
        "norm_lr_scale": 3,
        "head_lr_scale": 0.3,
        "server_momentum": 0.4,
        "server_whitening": 0.5,
        "augment": ("warp", "light", "restyle"),
    }
    augmentations: ClassVar[Mapping[str, Augmentation]] = {
        "warp": apply_random_affine,
        "light": apply_color_jitter,
        "restyle": apply_rand_conv,
        "flip": apply_random_flip,
    }
    style_augmentations = ("restyle",)
    prefers_channels_last = True
    dummy_input_scale = 255

    @property
    def storage_dtype(self) -> str:
        return "float32" if self.table.get("pixel_range") else "uint8"

    def validate_config(self) -> None:
        super().validate_config()
        if (bounds := self.table.get("pixel_range")) and bounds[0] >= bounds[1]:
            raise FedbnError(f"pixel_range: expected [black, white] with black below white, not {list(bounds)}")
        channel_count = self.input_shape[0]
        if channel_count not in (1, 3):
            raise FedbnError(
                f"shape is [channels, height, width], with 1 (grayscale) or 3 (color) channels, not {channel_count}"
            )
