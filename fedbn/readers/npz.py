"""Streams the rows of the arrays in an .npz file, because `np.load` would decompress a whole array into memory."""

import io
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, repeat
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from fedbn.errors import FedbnError
from fedbn.readers.limits import MAX_ARRAY_BLOCK_BYTES, MAX_OUTPUTS, MAX_SAMPLES

_BLOCK_BYTES = 1 << 20
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, ValueError, RuntimeError)
_MAX_HEADER_BYTES = 10_000  # NumPy applies this limit too, but only after reading the whole header
_CLASS_NAME_KEYS = ("classes", "class_names", "target_names", "label_names")
_IS_LABEL_KEY = re.compile(r"y|.*(?:label|target|class).*|y_.*|.*_y", re.IGNORECASE).fullmatch


class NpzRow(NamedTuple):
    location: str
    split: str | None
    input: np.ndarray
    target: np.ndarray | None


def read_npz_rows(path: Path, *, for_training: bool) -> Iterator[NpzRow]:
    """Yield the rows of `path`. Unless `for_training`, read no targets, and only x_test if the file has it.

    Without x_test, no row has a split. If the file lists its class names, integer targets are replaced by those names.
    """
    with path.open("rb") as file, _report_corruption(path), zipfile.ZipFile(file) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}

        def open_rows(key: str) -> tuple[int, Iterator[np.ndarray]]:
            # `zipfile` does not bound the output of the other algorithms, which NumPy never writes.
            if archive.getinfo(members[key]).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{key} has an unsupported compression method")
            return _open_array_rows(archive.open(members[key]), f"{path}, {key}")

        keys = [key for key in ("x_train" if "x_train" in members else "x", "x_test") if key in members]
        if not keys:
            raise FedbnError(
                f"{path} contains {list(members)[:6]}, not x_train: "
                "save it with np.savez(FILE, x_train=..., y_train=...), and optionally x_test and y_test"
            )
        names_key = next((key for key in _CLASS_NAME_KEYS if key in members), None)
        label_keys = sorted(filter(_IS_LABEL_KEY, members.keys() - {"y_test", *_CLASS_NAME_KEYS}))
        for key in keys if for_training else keys[-1:]:
            row_count, inputs = open_rows(key)
            targets: Iterator[np.ndarray | None] = repeat(None)
            if for_training and (target_key := "y" + key[1:]) in members:
                target_count, targets = open_rows(target_key)
                if target_count != row_count:
                    raise FedbnError(
                        f"{path}: {key} has {row_count} rows but {target_key} has {target_count}; "
                        "save one label per sample"
                    )
                if names_key:
                    class_names = list(islice(open_rows(names_key)[1], MAX_OUTPUTS))
                    targets = _replace_indices(targets, class_names, f"{path}, {target_key}")
            elif for_training and key != "x_test" and label_keys:
                raise FedbnError(f"{path} has no array {target_key}, but it has {label_keys[0][:60]!r}: rename it")
            split = None if "x_test" not in members else "test" if key == "x_test" else "train"
            for index, (input_array, target) in enumerate(zip(inputs, targets, strict=False)):
                yield NpzRow(f"{path}, {key}[{index}]", split, input_array, target)


def _replace_indices(
    targets: Iterator[np.ndarray | None], class_names: list[np.ndarray], location: str
) -> Iterator[np.ndarray | None]:
    """Yield `targets`, with each integer replaced by that entry of `class_names` if those are strings."""
    has_names = bool(class_names) and class_names[0].dtype.kind in "US"
    for target in targets:
        if target is None or target.size != 1 or target.dtype.kind not in "iu" or not has_names:
            yield target
        elif 0 <= target.item() < len(class_names):
            yield class_names[target.item()]
        else:
            raise FedbnError(f"{location}: the label {target} is not an index into its {len(class_names)} class names")


def read_npy(path: Path) -> np.ndarray:
    """Return the array in the .npy file at `path` as a read-only memory map."""
    with path.open("rb") as file, _report_corruption(path):
        _read_header(file)
        return npy.open_memmap(path, mode="r")


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except _CORRUPTION_ERRORS as error:
        raise FedbnError(f"{path} is corrupt or is not a NumPy file ({error}): copy or save it again") from error


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the order is column-major, and the dtype in the .npy header of `stream`."""
    is_version_1 = npy.read_magic(stream) == (1, 0)
    length_field = stream.read(2 if is_version_1 else 4)
    if (header_bytes := int.from_bytes(length_field, "little")) > _MAX_HEADER_BYTES:
        raise ValueError(f"an array header of {header_bytes:,} bytes exceeds the limit of {_MAX_HEADER_BYTES:,}")
    header = io.BytesIO(length_field + stream.read(header_bytes))
    return npy.read_array_header_1_0(header) if is_version_1 else npy.read_array_header_2_0(header)


def _read_block(stream: IO[bytes], byte_count: int) -> np.ndarray:
    """Return the next `byte_count` bytes of `stream`. A single `read` would allocate them twice."""
    block = np.empty(byte_count, np.uint8)
    for start in range(0, byte_count, _BLOCK_BYTES):
        chunk = block[start : start + _BLOCK_BYTES]
        if len(content := stream.read(len(chunk))) != len(chunk):
            raise EOFError("an array is truncated")
        chunk[:] = np.frombuffer(content, np.uint8)
    return block


def _open_array_rows(stream: IO[bytes], location: str) -> tuple[int, Iterator[np.ndarray]]:
    """Read the .npy header from `stream`, and return the row count and an iterator over the rows."""
    shape, is_column_major, dtype = _read_header(stream)
    if dtype.kind not in "biufUS" or not shape:
        raise FedbnError(
            f"{location} is {dtype}{list(shape)}: save an array of numbers or of fixed-width strings, with one row "
            "per sample (Python objects are never loaded)"
        )
    row_count, row_bytes = shape[0], math.prod(shape[1:]) * dtype.itemsize
    # In column-major order, each row spans the whole array, so it must be read as one block.
    rows_per_block = max(1, row_count if is_column_major else _BLOCK_BYTES // max(1, row_bytes))
    if row_count > MAX_SAMPLES:
        raise FedbnError(f"{location} has {row_count:,} rows, which exceeds the limit of {MAX_SAMPLES:,}: use a subset")
    if rows_per_block * row_bytes > MAX_ARRAY_BLOCK_BYTES:
        raise FedbnError(
            f"{location} cannot be read in blocks of at most {MAX_ARRAY_BLOCK_BYTES >> 20} MiB: "
            "save np.ascontiguousarray(x), with one row per sample"
        )

    def iter_rows() -> Iterator[np.ndarray]:
        for start in range(0, row_count, rows_per_block):
            block_row_count = min(rows_per_block, row_count - start)
            block = _read_block(stream, block_row_count * row_bytes).view(dtype)
            yield from block.reshape((block_row_count, *shape[1:]), order="F" if is_column_major else "C")

    return row_count, iter_rows()
