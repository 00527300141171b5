"""Writes the images of `fedbn-predict --annotate`."""

import re
from pathlib import Path

from export.runtime.prediction import Prediction
from fedbn.errors import FedbnError
from fedbn.readers.image_file import IMAGE_SUFFIXES
from fedbn.task_types.object_detection.boxes import DEFAULT_MIN_SCORE

_JPEG_QUALITY = 90
_MAX_STEM_LENGTH = 60


class AnnotatedImageWriter:
    """Names each file in `output_directory` after its input. Never overwrites a file, which could be an input."""

    def __init__(self, output_directory: Path, min_score: float | None) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory = output_directory
        self._min_score = DEFAULT_MIN_SCORE if min_score is None else min_score

    def write_image(self, prediction: Prediction) -> None:
        input_path = Path(prediction.name)
        name = input_path.stem if input_path.suffix.lower() in IMAGE_SUFFIXES else input_path.name
        image = prediction.draw_detections(self._min_score)
        stem = re.sub(r"[^\w.-]+", "-", name)[-_MAX_STEM_LENGTH:].strip("-.") or "image"
        path, number = self._output_directory / f"{stem}.jpg", 1
        while path.exists():
            number += 1
            path = path.with_name(f"{stem}-{number}.jpg")
        try:
            image.save(path, quality=_JPEG_QUALITY)
        except OSError as error:
            raise FedbnError(f"cannot write {path}: {error}; free disk space, or change --annotate") from error
