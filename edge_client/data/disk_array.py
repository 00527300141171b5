"""Arrays stored in flat files, for data that is larger than memory."""

import math
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from edge_client.data.datasets import IndexableArray

MAX_IN_MEMORY_BYTES = 16 << 20


def open_array(path: Path, row_shape: tuple[int, ...], dtype: str) -> IndexableArray:
    """Return the rows in `path`: loaded into memory up to `MAX_IN_MEMORY_BYTES`, and as a `DiskArray` above that."""
    if path.stat().st_size <= MAX_IN_MEMORY_BYTES:
        return np.fromfile(path, dtype).reshape(-1, *row_shape)
    return DiskArray(path, row_shape, dtype)


class DiskArray:
    """Reads each requested row directly into the batch buffer. It remains valid after `path` is unlinked.

    The page cache serves these reads as it would a memory map. Mapped pages, however, count as resident memory, so
    one epoch over a memory map would grow the process to the size of the data.
    """

    def __init__(self, path: Path, row_shape: tuple[int, ...], dtype: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._row_shape, self._dtype = row_shape, np.dtype(dtype)
        self._row_bytes = math.prod(row_shape) * self._dtype.itemsize
        self._row_count = os.fstat(self._descriptor).st_size // self._row_bytes

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        batch = np.empty((len(indices), self._row_bytes), np.uint8)
        for row, index in zip(batch, indices.tolist(), strict=True):
            if os.preadv(self._descriptor, [row.data], index * self._row_bytes) != self._row_bytes:
                raise IndexError(f"row index {index} is out of range for {self._row_count} rows")
        return batch.view(self._dtype).reshape(len(indices), *self._row_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an in-memory array, because the receiving process can be on another host."""
        return np.asarray, (self[np.arange(self._row_count)],)
