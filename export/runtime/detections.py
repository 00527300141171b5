"""Converts a detector's output for one image to boxes in the pixels of the original image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
from PIL import Image

from fedbn.modalities.image.letterbox import SourceImage
from fedbn.task_types.object_detection.boxes import CLASS_INDEX, SCORE, select_boxes

_HUE_STEP_DEGREES = 137  # the golden angle, which keeps the colors of any number of classes apart


class Detection(TypedDict):
    label: str
    score: float
    box: list[float]
    """x1, y1, x2, y2."""


@dataclass(frozen=True, eq=False)
class DetectorOutput:
    output: np.ndarray
    class_names: Sequence[str]
    source: SourceImage
    input_shape: tuple[int, ...]

    def get_detections(self, min_score: float) -> list[Detection]:
        """Return the objects that score at least `min_score`, best first."""
        boxes = select_boxes(self.output, min_score).astype(np.float64)
        fractions = np.minimum(boxes[:, :4] / self.source.get_content_fractions(self.input_shape), 1)
        corners = (fractions * np.tile(self.source.size, 2)).round(1)
        return [
            Detection(label=self.class_names[int(box[CLASS_INDEX])], score=float(box[SCORE]), box=[x1, y1, x2, y2])
            for box, (x1, y1, x2, y2) in zip(boxes, corners.tolist(), strict=True)
            if x1 < x2 and y1 < y2  # otherwise the box is in the padding
        ]

    def draw_detections(self, min_score: float) -> Image.Image:
        """Return the original image with the result of `get_detections` drawn on it."""
        from fedbn.modalities.image.drawing import draw_boxes  # loads FreeType

        return draw_boxes(
            self.source.decode((3, *self.source.size[::-1])),
            (
                (found["box"], f"{found['label']} {found['score']:.2f}", self._get_color(found["label"]))
                for found in reversed(self.get_detections(min_score))
            ),
        )

    def _get_color(self, class_name: str) -> str:
        return f"hsl({(50 + _HUE_STEP_DEGREES * self.class_names.index(class_name)) % 360}, 100%, 65%)"
