"""Stores the location of each decoded sample on disk, because there can be millions."""

import os
import weakref
from pathlib import Path

import numpy as np

from edge_client.data.disk_array import DiskArray

NAMES_FILE = "names.bin"
NAME_OFFSETS_FILE = "name-offsets.bin"


def get_name_prefix(source: Path) -> str:
    """Return the text with which the name of every sample at `source` starts."""
    return str(source) if source.parts else ""


class SampleNames:
    """Reads `NAMES_FILE`, the concatenated names without their common prefix.

    `NAME_OFFSETS_FILE` has the int64 offset of each name, and that of the end of the file. An instance remains valid
    after the files are unlinked.
    """

    def __init__(self, directory: Path, source: Path) -> None:
        self._descriptor = os.open(directory / NAMES_FILE, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._offsets = DiskArray(directory / NAME_OFFSETS_FILE, (), "int64")
        self._prefix = get_name_prefix(source)

    def __call__(self, index: int) -> str:
        start, end = self._offsets[np.array([index, index + 1])].tolist()
        return self._prefix + os.fsdecode(os.pread(self._descriptor, end - start, start))

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Pickle as None, because the receiving process can be on another host."""
        return type(None), ()
