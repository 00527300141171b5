"""Infers the input shape and the model of an image task, and rejects images whose labels are boxes or masks."""

import re
import statistics
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from coordinator.task_init.options import InferredDataConfig
from fedbn.errors import FedbnError
from fedbn.models.pretrained_draft import draft_pretrained_tables
from fedbn.readers.files import UnreadableFileError
from fedbn.readers.image_file import open_image
from fedbn.readers.names import normalize_name

_MAX_MEASURED_IMAGES = 200
_MAX_NATIVE_SIZE = 96
_MAX_MASK_COLORS = 16
_IMAGE_DIRECTORY = re.compile(r"(.* )?(jpeg)?(images?|imgs?|photos|frames)|(train|val)\d{4}")
_ANNOTATION_DIRECTORY = re.compile(r"(.* )?(masks?|annotations?|anns?|labels?|gt|ground ?truth|segmentation.*|trimaps)")
_MASK_SUFFIX = re.compile(r"[_ -](mask|gt|seg|label)$", re.IGNORECASE)


def measure_image_shape(files: list[Path]) -> tuple[int, int, int]:
    """Return the channel count and the median height and width of `files`, as they are displayed."""
    shapes, errors = [], []
    for file in files[:: 1 + len(files) // _MAX_MEASURED_IMAGES]:
        try:
            with open_image(file) as image:
                # EXIF orientations from 5 to 8 exchange the axes. `getexif` would decode a whole PNG file.
                is_transposed = "exif" in image.info and image.getexif().get(0x0112, 1) > 4
                width, height = image.size[::-1] if is_transposed else image.size
                shapes.append((1 if image.mode[0] in "1LIF" else 3, height, width))
        except UnreadableFileError as error:
            errors.append(error)
    if not shapes:
        raise FedbnError(f"no image of the sample can be read, starting with {errors[0]}: convert or replace the files")
    channel_counts, heights, widths = zip(*shapes, strict=True)
    return max(channel_counts), statistics.median_low(heights), statistics.median_low(widths)


def add_image_keys(inferred: InferredDataConfig, channel_count: int, height: int, width: int) -> None:
    """Add `kind` and `shape` to `inferred`, and the pretrained model if images of this size suit it."""
    tables = draft_pretrained_tables(height, width, channel_count)
    if tables is None:
        scale = min(1, _MAX_NATIVE_SIZE / max(height, width))
        shape = [channel_count, max(1, round(scale * height)), max(1, round(scale * width))]
        inferred.table |= {"kind": "image", "shape": shape}
        return
    inferred.table |= {"kind": "image"} | tables.pop("data")
    inferred.other_tables = tables
    inferred.notes.append("`serve` downloads the pretrained weights once. model.pretrained also accepts a file.")


def check_no_annotations(root: Path, image_files: list[Path]) -> None:
    """Raise `FedbnError` if the tree at `root` labels its `image_files` with boxes or masks instead of classes."""
    if evidence := _find_annotation_directory(root, image_files) or _find_mask_file(image_files):
        raise FedbnError(
            f"{evidence} contains annotations instead of classes: pass --task-type object_detection for YOLO, COCO "
            "or VOC boxes, put only images in one directory per class, or pass --class-level if these are classes"
        )


def _find_annotation_directory(root: Path, image_files: list[Path]) -> Path | None:
    for directory in sorted({file.parent for file in image_files}):
        for path in (directory, *directory.parents):
            if path == root:
                break
            if _IMAGE_DIRECTORY.fullmatch(normalize_name(path.name)):
                for sibling in sorted(path.parent.iterdir()):
                    if sibling.is_dir() and _ANNOTATION_DIRECTORY.fullmatch(normalize_name(sibling.name)):
                        return sibling
        if coco_file := next(directory.glob("*coco*.json"), None):
            return coco_file
    return None


def _find_mask_file(image_files: list[Path]) -> Path | None:
    """Return a mask that is paired by name with an image, in the same directory or in the only other one."""
    files_by_directory: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in image_files:
        files_by_directory[file.parent][file.stem] = file
    for files in files_by_directory.values():
        for stem, file in files.items():
            if (image_stem := _MASK_SUFFIX.sub("", stem)) != stem and image_stem in files:
                return file
    if len(files_by_directory) != 2:
        return None
    first_files, second_files = (
        {_MASK_SUFFIX.sub("", stem): file for stem, file in files.items()} for files in files_by_directory.values()
    )
    if first_files.keys() != second_files.keys():
        return None
    for masks, images in ((first_files, second_files), (second_files, first_files)):
        stems = list(masks)[:3]
        if all(_has_few_colors(masks[stem]) and not _has_few_colors(images[stem]) for stem in stems):
            return masks[stems[0]].parent
    return None


def _has_few_colors(file: Path) -> bool:
    """Return whether the image has several colors, but at most `_MAX_MASK_COLORS`."""
    with suppress(UnreadableFileError), open_image(file) as image:
        return len(image.getcolors(_MAX_MASK_COLORS) or ()) > 1
    return False
