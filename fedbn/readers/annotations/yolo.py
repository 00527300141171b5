"""YOLO labels: a text file for each image, and the class names in `data.yaml` or in a list."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedbn.errors import FedbnError
from fedbn.readers.annotations.boxes import Annotation, Box, InvalidLabelError, read_annotation_bytes
from fedbn.readers.files import read_lines
from fedbn.readers.limits import MAX_BOXES

CONFIG_SUFFIXES = (".yaml", ".yml")
_NAME_LIST = re.compile(r"(classes|labels|names)\.txt|.*\.(names|labels)", re.IGNORECASE)
_SPLIT_KEYS = {"test": "test", "val": "test", "valid": "test", "train": "train"}


@dataclass(frozen=True)
class YoloConfig:
    file: Path
    class_names: dict[int, str]
    splits: dict[Path, str] = field(default_factory=dict)
    """The split of each image directory or image list that the file names."""
    has_keypoints: bool = False


def is_config_file(file: Path) -> bool:
    return file.suffix.lower() in CONFIG_SUFFIXES or bool(_NAME_LIST.fullmatch(file.name))


def read_config(files: Iterable[Path]) -> YoloConfig | None:
    """Return the config among `files`, which are in one directory. Raise `FedbnError` if two of them disagree."""
    configs = [config for file in files if (config := _read_config_file(file))]
    for config in configs[1:]:
        if config.class_names != configs[0].class_names:
            raise FedbnError(f"{configs[0].file} and {config.file} list different classes: remove one of them")
    return max(configs, key=lambda config: len(config.splits), default=None)


def _read_config_file(file: Path) -> YoloConfig | None:
    if file.suffix.lower() not in CONFIG_SUFFIXES:
        names = filter(None, map(str.strip, read_lines(file)))
        return YoloConfig(file, dict(enumerate(names)))
    import yaml  # slow to import, and not needed for prediction

    try:
        content: Any = yaml.load(read_annotation_bytes(file), yaml.BaseLoader)  # yields only strings, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        raise FedbnError(f"{file} is not valid YAML ({' '.join(str(error).split()):.200}): correct it") from error
    if not content:
        raise FedbnError(f"{file} is empty: add the class names, or remove it")
    if not isinstance(content, dict) or not isinstance(entries := content.get("names"), list | dict):
        return None
    items = list(enumerate(entries) if isinstance(entries, list) else entries.items())
    if not all(str(index).isdecimal() and isinstance(name, str) for index, name in items):
        raise FedbnError(f"{file}: names must be a list of class names, or map each index to a name")
    # The key `path` is ignored, because it is usually the directory on the machine that wrote the file.
    splits = {
        file.parent / path.removeprefix("../"): split
        for key, split in _SPLIT_KEYS.items()
        for path in (content[key] if isinstance(content.get(key), list) else [content.get(key)])
        if path and isinstance(path, str)
    }
    return YoloConfig(file, {int(index): name for index, name in items}, splits, "kpt_shape" in content)


def read_yolo_file(file: Path, config: YoloConfig | None) -> Annotation:
    """Return the boxes in `file`. A polygon or a rotated box yields its bounding box."""
    boxes: list[Box] = []
    try:
        for line_number, line in enumerate(read_lines(file), 1):
            if line.strip() and len(boxes) <= MAX_BOXES:
                boxes.append(_parse_line(line, f"{file}, line {line_number}", config))
    except FedbnError as error:
        raise InvalidLabelError(str(error)) from error
    for index, box in enumerate(boxes if config else ()):
        assert config and isinstance(box.label, int)
        if box.label not in config.class_names:
            raise FedbnError(f"{box.location}: {config.file} has no class {box.label}; indices start at 0")
        boxes[index] = box._replace(label=config.class_names[box.label])
    return Annotation(boxes, is_normalized=True)


def _parse_line(line: str, location: str, config: YoloConfig | None) -> Box:
    error = FedbnError(f"{location} is {line.strip()!r:.60}, not a class index, center x, center y, width and height")
    try:
        class_index, *values = (float(word.replace(",", ".")) for word in line.split())
    except ValueError:
        raise error from None
    if not class_index.is_integer() or len(values) < 4:
        raise error
    if len(values) < 6 or (config and config.has_keypoints):  # a fifth value is a confidence or a track id
        x, y, width, height = values[:4]
        if min(width, height) < 0:
            raise error
        return Box(location, int(class_index), (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    if len(values) % 2 or not all(abs(value) < 2 for value in values):
        raise error
    xs, ys = values[::2], values[1::2]
    return Box(location, int(class_index), (min(xs), min(ys), max(xs), max(ys)))
