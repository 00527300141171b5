"""COCO labels: one JSON file for many images."""

import codecs
from pathlib import Path
from typing import Any

import msgspec

from fedbn.errors import FedbnError
from fedbn.readers.annotations.boxes import Annotation, Box, InvalidLabelError, read_annotation_bytes
from fedbn.readers.load_report import LoadReport

_Id = int | float | str  # pandas writes the id 7 as 7.0


class _Image(msgspec.Struct):
    id: _Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: _Id
    name: int | str


class _Object(msgspec.Struct):
    image_id: _Id
    id: Any = None
    category_id: Any = None
    bbox: Any = None
    iscrowd: Any = 0
    ignore: Any = 0


class _Dataset(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


class CocoFile:
    """The parsed content of `file`. `file_names` has the path of each image id, as the file states it."""

    def __init__(self, file: Path, dataset: _Dataset, report: LoadReport) -> None:
        self._file = file
        self._images = {_format_id(image.id): image for image in dataset.images}
        self._class_names = {_format_id(category.id): str(category.name) for category in dataset.categories}
        if (len(self._images), len(self._class_names)) != (len(dataset.images), len(dataset.categories)):
            raise FedbnError(f"{file} gives two images or two categories the same id: export it again")
        self.file_names = {image_id: image.file_name for image_id, image in self._images.items()}
        self._objects: dict[str, list[_Object]] = {image_id: [] for image_id in self._images}
        for entry in dataset.annotations:
            if (objects := self._objects.get(_format_id(entry.image_id))) is None:
                report.add_warning("boxes with an unknown image_id were skipped", f"{file}, annotation {entry.id}")
            else:
                objects.append(entry)

    @property
    def class_names(self) -> list[str]:
        return list(self._class_names.values())

    def read_annotation(self, image_id: str) -> Annotation:
        image = self._images[image_id]
        boxes = list(map(self._convert_object, self._objects[image_id]))
        return Annotation(boxes, stated_size=(image.width or 0, image.height or 0))

    def _convert_object(self, entry: _Object) -> Box:
        location = f"{self._file}, annotation {entry.id}"
        if (class_name := self._class_names.get(_format_id(entry.category_id))) is None:
            raise InvalidLabelError(f"{location} has the unknown category_id {entry.category_id!r:.40}")
        try:
            x, y, width, height = msgspec.convert(entry.bbox, tuple[float, float, float, float], strict=False)
        except msgspec.ValidationError as error:
            raise InvalidLabelError(f"{location} has the bbox {entry.bbox!r:.60}, not [x, y, width, height]") from error
        is_ignored = any(flag in (1, "1") for flag in (entry.iscrowd, entry.ignore))
        return Box(location, class_name, (x, y, x + width, y + height), is_ignored)


def _format_id(value: object) -> str:
    return str(value).removesuffix(".0")


def read_coco_file(file: Path, report: LoadReport) -> CocoFile | None:
    """Return the content of `file`, or None if it is another kind of JSON file."""
    content = read_annotation_bytes(file).removeprefix(codecs.BOM_UTF8)
    if content.strip() and not (b'"images"' in content and (b'"categories"' in content or b'"bbox"' in content)):
        return None
    try:
        return CocoFile(file, msgspec.json.decode(content, type=_Dataset, strict=False), report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FedbnError(f"{file} is not a valid COCO file ({error}): correct it, or export it again") from error
