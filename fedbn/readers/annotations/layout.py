"""Pairs label files with images, and finds each image's split, in the directory layouts that labeling tools write."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath, PurePosixPath

from fedbn.errors import FedbnError
from fedbn.readers.files import SPLIT_ALIASES, read_lines

# A directory that names a kind of file, and therefore differs between the paths of an image and of its labels.
_FILE_KIND = re.compile(r"(jpeg|png)?(images?|imgs?)|labels?|annotations?|xmls?", re.IGNORECASE)
_SPLIT_NAME = re.compile(rf"(?:obj_|instances_|autosplit_)?({'|'.join(SPLIT_ALIASES)})(?:\d{{4}}|_data|_?set)?")


def parse_split(names: Iterable[str]) -> str | None:
    """Return the split that the first of the directory or file `names` such as "valid" or "train2017" denotes."""
    matches = (_SPLIT_NAME.fullmatch(name.casefold()) for name in names)
    return next((SPLIT_ALIASES[match[1]] for match in matches if match), None)


def is_dataset_subdirectory(directory: Path) -> bool:
    return bool(_FILE_KIND.fullmatch(directory.name) or parse_split([directory.name]))


class ImageIndex:
    """Looks up the `images` below `root`."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self._root = root
        self.splits = {image: parse_split(image.relative_to(root).parts[:-1]) for image in images}
        self._images_by_key: defaultdict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._images_by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._images_by_key[_get_key(image.relative_to(root))].append(image)
            self._images_by_stem[image.stem].append(image)
        self._directory_keys = {key[:-1] for key in self._images_by_key}

    def find_images(self, source: Path, file_name: str | None = None) -> list[Path]:
        """Return the images that the label file `source` is for, or else the one that it calls `file_name`.

        An image matches if its path is the same apart from directories such as images/ and labels/. Otherwise it is
        the only one with that name which is not in another split. Raises `FedbnError` if there are several.
        """
        relative_source = source.relative_to(self._root)
        path = PurePosixPath(source.name if file_name is None else file_name.replace("\\", "/"))
        key = _get_key(relative_source.parent / path)
        images = self._images_by_key.get(key, [])
        if not (is_exact := images or (file_name is None and key[:-1] in self._directory_keys)):
            split = parse_split([*relative_source.parts[:-1], source.stem if file_name else "", *path.parts[:-1]])
            candidates = self._images_by_stem.get(path.stem, [])
            images = [image for image in candidates if not split or self.splits[image] in (split, None)]
        # Of several images, prefer those whose path ends like `path`, with as many directories as possible.
        for part_count in range(1, len(path.parts) + 1):
            images = [image for image in images if image.parts[-part_count:] == path.parts[-part_count:]] or images
        if len(images) > 1 and not is_exact:
            raise FedbnError(f"{source}: {str(path)!r:.80} can refer to {images[0]} or {images[1]}: rename one of them")
        return images

    def apply_split_list(self, file: Path, split: str) -> None:
        """Assign `split` to the images in `file`, which has one path or one name without a suffix on each line."""
        for name in filter(None, map(str.strip, read_lines(file))):
            for image in self.find_images(file, f"{name}.jpg" if name in self._images_by_stem else name):
                self.splits[image] = split


def _get_key(path: PurePath) -> tuple[str, ...]:
    return (*(name.casefold() for name in path.parts[:-1] if not _FILE_KIND.fullmatch(name)), path.stem)
