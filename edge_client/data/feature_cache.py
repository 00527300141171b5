"""A disk cache for the outputs of a frozen trunk, so that each is computed once and not in every epoch."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np

from fedbn.storage.atomic import make_directory

MAX_CACHE_BYTES = 1 << 30
_MAX_FREE_SPACE_FRACTION = 0.25


class FeatureCache:
    """Stores float32 arrays by key, in an unlinked file in `directory`, which is the system's temporary one if None.

    Arrays that exceed `MAX_CACHE_BYTES`, or a quarter of the free disk space, are computed again on each request.
    """

    def __init__(self, directory: Path | None) -> None:
        if directory is not None:
            make_directory(directory)
        free_bytes = shutil.disk_usage(directory or tempfile.gettempdir()).free
        self._budget_bytes = min(MAX_CACHE_BYTES, _MAX_FREE_SPACE_FRACTION * free_bytes)
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)
        self._entries: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        self._size_bytes = 0

    def get_or_compute(self, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the array of `key`, calling `compute` if it is not stored."""
        if key in self._entries:
            offset, shape = self._entries[key]
            array = np.empty(shape, np.float32)
            os.preadv(self._file.fileno(), [array.data], offset)
            return array
        array = np.ascontiguousarray(compute(), np.float32)
        fits_budget = self._size_bytes + array.nbytes <= self._budget_bytes
        if fits_budget and os.pwrite(self._file.fileno(), array.data, self._size_bytes) == array.nbytes:
            self._entries[key] = self._size_bytes, array.shape
            self._size_bytes += array.nbytes
        return array

    def clear(self) -> None:
        self._entries.clear()
        self._size_bytes = 0
