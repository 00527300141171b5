"""The boxes of one image as a label file states them, and their validation against the image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.limits import MAX_ANNOTATION_FILE_BYTES, MAX_BOXES
from fedbn.readers.load_report import LoadReport

_SIZE_TOLERANCE = 0.02  # a fraction of the image's size, which covers rounding and coordinates that start at 1
_MIN_INSIDE_FRACTION = 0.1  # of a box's area
# For each EXIF orientation that exchanges the axes: whether the displayed x and y then run backward.
_REVERSED_AXES = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class InvalidLabelError(FedbnError):
    """The labels of one image are invalid. Training can continue with the other images."""


class Box(NamedTuple):
    location: str
    label: str | int
    """A class name, or an index into the task's classes."""
    corners: tuple[float, ...]
    """x1, y1, x2, y2."""
    is_ignored: bool = False


@dataclass(frozen=True)
class Annotation:
    boxes: list[Box] = field(default_factory=list)
    is_normalized: bool = False
    """Whether coordinates are fractions of the image's size instead of pixels."""
    stated_size: tuple[float, float] = (0, 0)
    """The image's width and height according to the label file, or zeros."""


def read_annotation_bytes(file: Path) -> bytes:
    if (byte_count := file.stat().st_size) > MAX_ANNOTATION_FILE_BYTES:
        raise FedbnError(
            f"{file} has {byte_count >> 20} MiB, above the limit of {MAX_ANNOTATION_FILE_BYTES >> 20} MiB for a label "
            "file: export this device's images only, or use the YOLO format"
        )
    return file.read_bytes()


def normalize_boxes(annotation: Annotation, size: tuple[int, int], orientation: int, report: LoadReport) -> list[Box]:
    """Return the boxes in fractions of the displayed image, which has `size` after its EXIF `orientation`.

    Raises:
        InvalidLabelError: A box is outside the image, or the labels are for an image of another aspect ratio.
        FedbnError: There are more than `MAX_BOXES`.
    """
    if len(annotation.boxes) > MAX_BOXES:
        raise FedbnError(
            f"{annotation.boxes[MAX_BOXES].location} exceeds the limit of {MAX_BOXES} boxes in one image: "
            "cut the image into tiles"
        )
    stated_size = annotation.stated_size if min(annotation.stated_size) > 0 else size
    # Some tools ignore the orientation, and then state the size of the stored pixels.
    is_unrotated = not _has_same_aspect_ratio(stated_size, size)
    if (
        is_unrotated
        and annotation.boxes
        and not (orientation in _REVERSED_AXES and _has_same_aspect_ratio(stated_size[::-1], size))
    ):
        raise InvalidLabelError(
            f"{annotation.boxes[0].location} is for an image of {stated_size[0]:g} x {stated_size[1]:g} pixels, "
            f"not {size[0]} x {size[1]}"
        )
    boxes = []
    for box in annotation.boxes:
        if not np.isfinite(box.corners).all():
            raise InvalidLabelError(f"{box.location} has a coordinate that is not finite")
        corners = np.reshape(box.corners, (2, 2)) / (1 if annotation.is_normalized else stated_size)
        if is_unrotated:
            corners = np.where(_REVERSED_AXES[orientation], 1 - corners[:, ::-1], corners[:, ::-1])
        corners = np.sort(corners.clip(-1e6, 1e6), axis=0)  # a box can be drawn from any corner
        clipped = corners.clip(0, 1)
        if not (area := np.diff(corners, axis=0).prod()):
            report.add_warning("boxes without an area were dropped", box.location)
            continue
        if np.diff(clipped, axis=0).prod() < _MIN_INSIDE_FRACTION * area:
            unit = "fractions from 0 to 1" if annotation.is_normalized else "pixels"
            raise InvalidLabelError(f"{box.location} has a box outside the image (coordinates are {unit})")
        if np.abs(clipped - corners).max() > _SIZE_TOLERANCE:
            report.add_warning("boxes that extend past their image were clipped", box.location)
        boxes.append(box._replace(corners=tuple(clipped.flat)))
    return boxes


def _has_same_aspect_ratio(size: tuple[float, ...], other_size: tuple[float, ...]) -> bool:
    return abs(size[0] * other_size[1] / (size[1] * other_size[0]) - 1) <= _SIZE_TOLERANCE
