"""Decodes images to letterboxed inputs, and their label files to box arrays."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from fedbn.errors import FedbnError, suggest_choice
from fedbn.modalities.decoder import ChannelOrder, Sample
from fedbn.modalities.image.decoder import ImageDecoder
from fedbn.modalities.image.letterbox import LetterboxedImage, SourceImage, letterbox_image
from fedbn.readers.annotations.boxes import Box, InvalidLabelError, normalize_boxes
from fedbn.readers.annotations.dataset import AnnotatedImages, list_dataset_files
from fedbn.readers.files import UnreadableFileError
from fedbn.readers.image_file import open_image
from fedbn.readers.limits import MAX_IMAGE_PIXELS
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import NameIndex
from fedbn.readers.objects import convert_to_array
from fedbn.readers.png_strips import can_stream_png
from fedbn.task_types.object_detection.boxes import IGNORED_SCORE, pad_boxes


class DetectionDecoder(ImageDecoder):
    """Every input is a `LetterboxedImage`, whose content comes from an `ImageDecoder` of the content's shape."""

    _dataset: tuple[Path, AnnotatedImages] | None = None

    def list_training_files(self, source: Path, report: LoadReport) -> list[Path]:
        return list_dataset_files(source, report)

    def measure_keys(self, files: Sequence[Path]) -> dict[str, Any]:
        return super().measure_keys([file for file in files if file.suffix.lower() in self.suffixes])

    def read_training_samples(self, source: Path, files: list[Path], report: LoadReport) -> Iterator[Sample]:
        """An image with an invalid label is skipped whole, because its objects would be learned as background."""
        if self._dataset is None or self._dataset[0] != source:  # `init` passes one file at a time
            self._dataset = source, AnnotatedImages(source, report)
        dataset, classes = self._dataset[1], NameIndex(self.output_names)
        for file in filter(dataset.is_image, files):
            try:
                (size, orientation), target = _read_geometry(file), None
                if (annotation := dataset.read_annotation(file)) is not None:
                    target = _encode_boxes(normalize_boxes(annotation, size, orientation, report), classes)
                image = self._letterbox_file(file, size, for_training=True)
            except InvalidLabelError as error:
                report.add_warning("images with an invalid label were skipped", str(error))
            except UnreadableFileError as error:
                report.add_warning("corrupt files were skipped", str(error))
            else:
                if target is not None:
                    target[:, :4] *= image.source.get_content_fractions(self.input_shape)
                yield Sample(str(file), image, target, dataset.get_split(file))

    def _decode_file(self, file: Path, report: LoadReport, for_training: bool) -> Iterator[Sample]:
        yield Sample(str(file), self._letterbox_file(file, _read_geometry(file)[0], for_training))

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        if isinstance(sample, Image.Image):
            size = _get_displayed_size(sample, Image.Image.getexif(sample).get(ExifTags.Base.Orientation, 1))
        else:
            sample = self._move_channels_last(convert_to_array(sample), "the image")
            size = sample.shape[1], sample.shape[0]

        def decode(shape: tuple[int, ...]) -> np.ndarray:
            return self._create_resizer(shape)._decode_object(sample, channel_order, for_training)

        return letterbox_image(SourceImage(size, decode), self.input_shape)

    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        try:
            return self._decode_object(array, "rgb", for_training=False)
        except FedbnError as error:
            raise FedbnError(f"{location}: {error}") from error

    def _letterbox_file(self, file: Path, size: tuple[int, int], for_training: bool) -> LetterboxedImage:
        def decode(shape: tuple[int, ...]) -> np.ndarray:
            return next(self._create_resizer(shape)._decode_file(file, LoadReport(), for_training)).input

        return letterbox_image(SourceImage(size, decode), self.input_shape)

    def _create_resizer(self, shape: tuple[int, ...]) -> ImageDecoder:
        return ImageDecoder(self.table, self.task_type, shape, self.input_dtype)


def _read_geometry(file: Path) -> tuple[tuple[int, int], int]:
    """Return the displayed width and height of the image in `file`, and its EXIF orientation."""
    with open_image(file) as image:
        # `getexif` decodes a whole PNG file. One that can be streamed is upright, and one above the limit is refused.
        is_oversized_png = image.format == "PNG" and image.width * image.height > MAX_IMAGE_PIXELS
        orientation = (
            1 if is_oversized_png or can_stream_png(image) else image.getexif().get(ExifTags.Base.Orientation, 1)
        )
        return _get_displayed_size(image, orientation), orientation


def _get_displayed_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    is_transposed = orientation in (5, 6, 7, 8) and image.format != "TIFF"  # Pillow transposes a TIFF's size
    return (image.height, image.width) if is_transposed else image.size


def _encode_boxes(boxes: list[Box], classes: NameIndex) -> np.ndarray:
    rows = [(*box.corners, IGNORED_SCORE if box.is_ignored else 1, _find_class_index(box, classes)) for box in boxes]
    return pad_boxes(np.reshape(rows, (-1, 6)))


def _find_class_index(box: Box, classes: NameIndex) -> int:
    if isinstance(box.label, int):
        if box.label not in range(len(classes.names)):
            raise FedbnError(f"{box.location}: the class index {box.label} is not from 0 to {len(classes.names) - 1}")
        return box.label
    if (class_index := classes.find_index(box.label)) is None:
        hint = suggest_choice(box.label, classes.names)
        raise FedbnError(f"{box.location}: the label {box.label[:60]!r} is not one of the task's classes, {hint}")
    return class_index
