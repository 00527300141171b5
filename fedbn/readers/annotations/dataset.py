"""A directory of images with YOLO, COCO or Pascal VOC labels."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from fedbn.errors import FedbnError
from fedbn.readers.annotations import yolo
from fedbn.readers.annotations.boxes import Annotation, InvalidLabelError
from fedbn.readers.annotations.coco import read_coco_file
from fedbn.readers.annotations.layout import ImageIndex, is_dataset_subdirectory, parse_split
from fedbn.readers.annotations.voc import read_voc_file
from fedbn.readers.files import list_data_files
from fedbn.readers.image_file import IMAGE_SUFFIXES
from fedbn.readers.load_report import LoadReport
from fedbn.readers.names import normalize_name

_LABEL_SUFFIXES = (".json", ".xml", ".txt", ".names", ".labels", ".data", *yolo.CONFIG_SUFFIXES)
_MASK_DIRECTORY = re.compile(r"masks?|segmentation.*", re.IGNORECASE)
_NON_LABEL_FILE = re.compile(r"(readme|licen[sc]e|labelmap|trainval|person_keypoints|panoptic).*", re.IGNORECASE)

_AnnotationReader = Callable[[], Annotation]


def list_dataset_files(source: Path, report: LoadReport) -> list[Path]:
    """Return the images and the label files at `source`, which is a directory or its data.yaml."""
    root = _get_root(source)
    files = list_data_files(root, (*IMAGE_SUFFIXES, *_LABEL_SUFFIXES), report)
    images = {file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    masks = {file for file in images if any(map(_MASK_DIRECTORY.fullmatch, file.relative_to(root).parts[:-1]))}
    image_stems = {file.stem for file in images - masks}
    files = [file for file in files if not (file in masks and file.stem in image_stems)]
    if is_dataset_subdirectory(root := root.resolve()):  # as in DATASET/train, whose class names are in DATASET
        files += sorted(file for file in root.parent.iterdir() if yolo.is_config_file(file) and file.is_file())
    return files


def _get_root(source: Path) -> Path:
    return source.parent if source.suffix.lower() in yolo.CONFIG_SUFFIXES and source.is_file() else source


class AnnotatedImages:
    """Finds the labels and the split of each image at `source`. An image in two formats uses COCO, then VOC."""

    def __init__(self, source: Path, report: LoadReport) -> None:
        files = list_dataset_files(source, LoadReport())
        self._root = root = _get_root(source)
        self._report = report
        self.images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        self._index = ImageIndex(root, self.images)
        self._readers: dict[Path, tuple[Path, _AnnotationReader]] = {}
        self._declared_names: list[str] = []

        config_files, label_files = defaultdict(list), defaultdict(list)
        for file in files:
            if yolo.is_config_file(file):
                config_files[file.parent.resolve()].append(file)
            elif not _NON_LABEL_FILE.fullmatch(file.name):
                label_files[file.suffix.lower()].append(file)
        self._configs = {path: config for path, group in config_files.items() if (config := yolo.read_config(group))}
        split_lists = self._apply_splits(label_files[".txt"])
        for file in label_files[".json"]:
            self._add_coco_file(file)
        for file in label_files[".xml"]:
            self._add_reader(file, None, partial(read_voc_file, file))
        for file in label_files[".txt"]:
            if file not in split_lists and "ImageSets" not in file.parts:
                self._add_reader(file, None, partial(yolo.read_yolo_file, file, self._find_config(file)))
        # COCO lists the images that have no object. The other tools write no file for those.
        self._labeled_directories = {
            image.parent for image, (file, _) in self._readers.items() if file.suffix.lower() != ".json"
        }
        self._is_split = {split == "test" for split in self._index.splits.values()} == {False, True}

    def is_image(self, file: Path) -> bool:
        return file in self._index.splits

    def get_split(self, image: Path) -> str | None:
        """Return the split of `image`. It is None if all images are in one, as when a tool calls them train."""
        return self._index.splits[image] if self._is_split else None

    def read_annotation(self, image: Path) -> Annotation | None:
        """Return the boxes of `image`, or None if it is unlabeled. Can raise `InvalidLabelError`."""
        if image in self._readers:
            return self._readers[image][1]()
        if image.parent not in self._labeled_directories:
            return None
        self._report.add_warning("images without a label file were taken to contain no object", str(image))
        return Annotation()

    def find_class_names(self) -> list[str]:
        """Return the names in the YOLO configs, then the other names in use. An unnamed index is its own name."""
        labels = {box.label for annotation in self.iter_annotations() for box in annotation.boxes}
        index_count = max((label + 1 for label in labels if isinstance(label, int)), default=0)
        if index_count > 100 * len(labels):
            raise FedbnError(f"{self._root} has the class index {index_count - 1}: add classes.txt with the names")
        used_names = sorted(label for label in labels if isinstance(label, str))
        configured_names = [name for config in self._configs.values() for _, name in sorted(config.class_names.items())]
        declared_names = [name for name in self._declared_names if name in labels]
        names: dict[str, str] = {}
        for name in [*map(str, range(index_count)), *configured_names, *declared_names, *used_names]:
            names.setdefault(normalize_name(name), name)
        return list(names.values())

    def iter_annotations(self) -> Iterator[Annotation]:
        """Yield the annotation of each image whose label file is valid."""
        for _, read_annotation in self._readers.values():
            with suppress(InvalidLabelError):
                yield read_annotation()

    def _find_config(self, file: Path) -> yolo.YoloConfig | None:
        """Return the config in the nearest directory above `file`."""
        path = self._root.resolve() / file.relative_to(self._root)
        return next((self._configs[parent] for parent in path.parents if parent in self._configs), None)

    def _apply_splits(self, text_files: list[Path]) -> set[Path]:
        """Apply the image lists among `text_files` and the splits of the configs. Return the lists."""
        configured = {path: split for config in self._configs.values() for path, split in config.splits.items()}
        for image in self.images:
            if directory := next((parent for parent in image.parents if parent in configured), None):
                self._index.splits[image] = configured[directory]
        split_lists = {
            file: split
            for file in text_files
            if (split := configured.get(file) or parse_split([file.stem]))
            and not self._index.find_images(file)
            and ("ImageSets" not in file.parts or file.parent.name in ("ImageSets", "Main"))
        }
        # An image that is in both lists is a training image.
        for file, split in sorted(split_lists.items(), key=lambda item: item[1] == "train"):
            self._index.apply_split_list(file, split)
        return set(split_lists)

    def _add_coco_file(self, file: Path) -> None:
        if (content := read_coco_file(file, self._report)) is None:
            return
        self._declared_names += content.class_names
        split = parse_split([file.stem])
        for image_id, file_name in content.file_names.items():
            for image in self._add_reader(file, file_name, partial(content.read_annotation, image_id)):
                self._index.splits[image] = split or self._index.splits[image]

    def _add_reader(self, file: Path, file_name: str | None, read_annotation: _AnnotationReader) -> list[Path]:
        images = self._index.find_images(file, file_name)
        if not images:
            location = str(file) if file_name is None else f"{file}, image {file_name!r:.80}"
            self._report.add_warning("labels without an image were skipped", location)
        for image in images:
            other_file, other_reader = self._readers.setdefault(image, (file, read_annotation))
            if other_reader is not read_annotation and other_file.suffix == file.suffix:
                raise FedbnError(f"{image} is labeled twice, in {other_file} and in {file}: remove one of the labels")
        return images
