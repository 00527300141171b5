"""Lists data files and reads text files line by line."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path

from fedbn.errors import FedbnError
from fedbn.readers.limits import MAX_LINE_CHARACTERS, MAX_SAMPLES
from fedbn.readers.load_report import LoadReport

SPLIT_ALIASES = {"train": "train", "training": "train"} | dict.fromkeys(
    ("test", "testing", "val", "valid", "validation", "dev"), "test"
)
_NON_TEXT_CHARACTER = re.compile(r"[\x00\udc80-\udcff]")
# Operating systems, NAS devices and tools create these. Some contain thumbnails or deleted copies of the data.
_SYSTEM_FILES = frozenset(
    ["__MACOSX", "Thumbs.db", "desktop.ini", "$RECYCLE.BIN", "System Volume Information", "lost+found", "__pycache__"]
) | {"@eaDir", "@Recycle", "@Recently-Snapshot", "#recycle", "#snapshot"}
_AUXILIARY_DIRECTORY = re.compile(r"masks?|annotations?|ground.?truth|gt|thumb(?:nail)?s", re.IGNORECASE)


class UnreadableFileError(FedbnError):
    """One data file is corrupt. Training can continue with the other files."""


def list_data_files(path: Path, suffixes: Collection[str], report: LoadReport) -> list[Path]:
    """Return `[path]` for a file. For a directory, return the files below it that have one of `suffixes`, sorted."""
    if not path.exists():
        raise FedbnError(f"{path} does not exist: check the path")
    if not path.is_dir():
        return [path]
    files = []
    for file in walk_directory(path):
        if file.suffix.lower() in suffixes and file.is_file():
            files.append(file)
        else:
            report.add_warning("files of another type were skipped", str(file))
        if len(files) > MAX_SAMPLES:
            raise FedbnError(f"{path} exceeds the limit of {MAX_SAMPLES:,} files: choose a smaller directory")
    if not files:
        raise FedbnError(f"{path} contains no file that this task can read ({' '.join(suffixes)}): check the path")
    return files


def assign_splits_and_labels(
    root: Path, files: list[Path], is_class: Callable[[str], bool]
) -> Iterator[tuple[Path, str | None, str | None]]:
    """Yield (file, split, label) for each of `files`, from its path below `root`, as in [train/][camera/]cat/1.jpg.

    The label is the directory, at any depth, that satisfies `is_class`. If none does, it is the first one.
    A class can also be named "train". If every top-level directory satisfies `is_class`, none of them is a split.

    Raises:
        FedbnError: A path names two classes, or is ambiguous in another way.
    """
    depth, is_class = len(root.parts), cache(is_class)
    top_level_names = {file.parts[depth] for file in files if len(file.parts) > depth + 1}
    split_names = {name for name in top_level_names if name.casefold() in SPLIT_ALIASES}
    has_top_level_splits = split_names == top_level_names and not all(map(is_class, top_level_names))
    for file in files:
        split, directory_names = None, []
        for level, name in enumerate(file.parts[depth:-1]):
            is_split = name.casefold() in SPLIT_ALIASES and (not is_class(name) if level else has_top_level_splits)
            if is_split and split is None:
                split = SPLIT_ALIASES[name.casefold()]
            else:
                directory_names.append(name)
        yield file, split, _select_label(file, directory_names, is_class)


def _select_label(file: Path, directory_names: list[str], is_class: Callable[[str], bool]) -> str | None:
    labels = [name for name in directory_names if is_class(name)]
    if not labels:
        # A number with subdirectories is more probably a camera or a year than a class index, so it matches no class.
        is_ambiguous = bool(directory_names) and directory_names[0].isdigit()
        return "/".join(directory_names if is_ambiguous else directory_names[:1]) or None
    if len({label.casefold() for label in labels}) > 1:
        raise FedbnError(f"{file} is in the directories of two classes, {labels[0]!r} and {labels[-1]!r}: move it")
    for name in directory_names:
        if _AUXILIARY_DIRECTORY.fullmatch(name) and not is_class(name):
            raise FedbnError(f"{file} is in the directory {name!r}, which does not contain samples: move or rename it")
    return labels[0]


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of the UTF-8 file at `path`, with their line endings. Raise `FedbnError` at an invalid one."""
    for line_number, line in enumerate(read_unchecked_lines(path), 1):
        check_line(line, str(path), line_number)
        yield line


def read_unchecked_lines(path: Path) -> Iterator[str]:
    """Yield the lines of `path`, each of which the caller must pass to `check_line`."""
    # With `surrogateescape`, an invalid byte is detected in its own line, so the error can give the line number.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            yield line
            while len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):  # discard the rest of a long line
                line = file.readline(MAX_LINE_CHARACTERS + 1)


def check_line(line: str, source: str, line_number: int) -> None:
    """Raise `FedbnError` if `line` is not text or exceeds `MAX_LINE_CHARACTERS`."""
    if match := _NON_TEXT_CHARACTER.search(line):
        cause = "a NUL character" if match[0] == "\0" else "an invalid byte"
        raise FedbnError(
            f"{source}, line {line_number} is not UTF-8 text (it has {cause}): save the file as UTF-8 ('CSV UTF-8')"
        )
    if len(line) > MAX_LINE_CHARACTERS:
        raise FedbnError(f"{source}, line {line_number} exceeds {MAX_LINE_CHARACTERS:,} characters: split it")


def walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the files below `directory` in name order, except hidden and system files."""
    if (resolved := directory.resolve()) in ancestors:  # a symbolic link cycle
        return
    with os.scandir(directory) as scanner:
        entries = sorted((entry.name, entry.is_dir()) for entry in scanner)
    for name, is_directory in entries:
        if not name.startswith((".", "~$")) and name not in _SYSTEM_FILES:
            yield from walk_directory(directory / name, ancestors | {resolved}) if is_directory else [directory / name]
