"""Infers which level of a directory tree names the classes."""

import re
from collections import defaultdict
from pathlib import Path

from coordinator.task_init.targets import deduplicate_names
from fedbn.errors import FedbnError
from fedbn.formatting import format_truncated_list
from fedbn.readers.files import SPLIT_ALIASES, walk_directory
from fedbn.readers.names import normalize_name

# The normalized name of a directory that groups files by date, source or split.
_GROUP_NAME = re.compile(
    r"(19|20)\d\d([-. ]?\d\d){0,2}([ t][\d -]+)?|\d\d[-.]\d\d[-.]\d{2,4}"
    r"|(cam|camera|session|batch|day|week|run|take|video|clip|site|device|part|shard|fold|subject)[ -]?(\d+|\b\w)"
    r"|(.* )?(train|test|val|valid)(\d+| .*)?"
)


def assign_directory_labels(root: Path, files: list[Path], class_level: int | None) -> dict[Path, str]:
    """Return the class of each of `files` that is in a class directory, or nothing if there are no such directories.

    Levels are counted from 1, below `root` or below the split directories if there are any.

    Raises:
        FedbnError: `class_level` is None, and the names do not show which level has the classes.
    """
    paths = _remove_split_directories(root, {file.parent for file in files if file != root})
    level = class_level or _select_class_level(root, [path for file in files if (path := paths.get(file.parent))])
    if level is None:
        return {}
    labels = {directory: path[level - 1] for directory, path in paths.items() if len(path) >= level}
    classes = set(map(normalize_name, labels.values()))
    if len(classes) < 2:
        raise FedbnError(f"{root} has fewer than two directories at level {level}: pass another --class-level")
    for directory, label in labels.items():
        if other_names := classes.intersection(map(normalize_name, paths[directory])) - {normalize_name(label)}:
            raise FedbnError(
                f"{directory} has two classes in its path, {label!r} and {min(other_names)!r}: rename or move it"
            )
    return {file: labels[file.parent] for file in files if file.parent in labels}


def _remove_split_directories(root: Path, directories: set[Path]) -> dict[Path, tuple[str, ...]]:
    """Return the names in the path of each of `directories` that can be classes."""
    paths = {directory: directory.relative_to(root).parts for directory in sorted(directories)}
    children = defaultdict(set)
    for path in paths.values():
        for depth, name in enumerate(path):
            children[path[:depth]].add(name)
    split_parents = set()
    for parent, child_names in children.items():
        split_names = {name for name in child_names if name.casefold() in SPLIT_ALIASES}
        if split_names == child_names:
            split_parents.add(parent)
        elif len(split_names) > 1:  # one can be a class, as "train" is among vehicles
            raise FedbnError(
                f"{root.joinpath(*parent)} has the directory {min(child_names - split_names)!r} next to "
                f"{' and '.join(sorted(split_names))}: move it elsewhere"
            )
    above_split, below_split = {}, {}
    for directory, path in paths.items():
        split_depth = next((depth for depth in range(len(path)) if path[:depth] in split_parents), None)
        above_split[directory] = path[:split_depth]
        below_split[directory] = () if split_depth is None else path[split_depth + 1 :]
    return below_split if any(below_split.values()) else above_split


def _select_class_level(root: Path, paths: list[tuple[str, ...]]) -> int | None:
    """Return the level that names the classes, given the directory names in the path of each file."""
    names_by_level = {}
    for level in range(1, max(map(len, paths), default=0) + 1):
        directory_names = [path[level - 1] for path in paths if len(path) >= level]
        if (
            2 * len(directory_names) >= len(paths)
            and len(distinct_names := deduplicate_names(dict.fromkeys(directory_names))) > 1
        ):
            names_by_level[level] = distinct_names
    if not names_by_level:
        return None
    levels = [
        level
        for level, directory_names in names_by_level.items()
        if 2 * sum(bool(_GROUP_NAME.fullmatch(normalize_name(name))) for name in directory_names)
        <= len(directory_names)
    ]
    if len(levels) == 1:
        return levels[0]
    if levels:
        # Numbered directories that each contain the same named directories are sources of the same classes.
        *upper_levels, level = levels
        are_upper_numbered = all(re.search(r"\d", name) for upper in upper_levels for name in names_by_level[upper])
        are_repeated = len({path[:level] for path in paths if len(path) >= level}) > len(names_by_level[level])
        if are_upper_numbered and are_repeated and not re.search(r"\d", "".join(names_by_level[level])):
            return level
    choices = " or ".join(
        f"--class-level {level} for {format_truncated_list(list(map(repr, directory_names)), 4)}"
        for level, directory_names in names_by_level.items()
    )
    raise FedbnError(
        f"{root} does not show which directories are classes: use one directory per class, or pass {choices}"
    )


def check_no_lost_class(root: Path, labels: dict[Path, str]) -> None:
    """Raise `FedbnError` if a sibling of the class directories has files, but none that is among `labels`."""
    labels_by_directory = {file.parent: label for file, label in labels.items()}
    parents = {
        root.joinpath(*path_parts[: path_parts.index(label)])
        for directory, label in labels_by_directory.items()
        if label in (path_parts := directory.relative_to(root).parts)
    }
    classes = set(map(normalize_name, labels_by_directory.values()))
    for parent in sorted(parents):
        for file in walk_directory(parent):
            name, *subpath_parts = file.relative_to(parent).parts
            if subpath_parts and normalize_name(name) not in classes:
                raise FedbnError(
                    f"the class {name!r} has no file of the type that the others have, only ones such as {file}: "
                    "convert them, or move the directory elsewhere"
                )
