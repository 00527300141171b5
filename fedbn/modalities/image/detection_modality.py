"""Images for object detection: letterboxed, labeled by annotation files, and augmented together with their boxes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from fedbn.modalities.image.box_augment import flip_with_boxes, warp_with_boxes
from fedbn.modalities.image.detection_decoder import DetectionDecoder
from fedbn.modalities.image.modality import ImageModality

if TYPE_CHECKING:
    from torch import Tensor

_BOX_AUGMENTATIONS = {"flip": flip_with_boxes, "warp": warp_with_boxes}
_TOTAL_VIEW_COUNT = 300
_MIN_VIEW_COUNT, _MAX_VIEW_COUNT = 2, 32


class DetectionImageModality(ImageModality):
    decoder_class = DetectionDecoder
    supports_online_bn = False
    augments_targets = True

    def augment_samples(self, batch: Tensor, targets: Tensor, names: Iterable[str]) -> tuple[Tensor, Tensor]:
        for name in names:
            if name in _BOX_AUGMENTATIONS:
                batch, targets = _BOX_AUGMENTATIONS[name](batch, targets)
            else:
                batch = self.augmentations[name](batch)
        return batch, targets

    def get_view_count(self, sample_count: int) -> int:
        return min(max(_TOTAL_VIEW_COUNT // sample_count, _MIN_VIEW_COUNT), _MAX_VIEW_COUNT)
