"""Tuning of the C allocator, so that each training step reuses the memory that the previous one freed."""

import numpy as np

_MMAP_THRESHOLD_BYTES = 8 << 20  # a higher threshold increases the peak memory of large models


def raise_mmap_threshold() -> None:
    """Allocate and free one block, which raises glibc's dynamic M_MMAP_THRESHOLD to its size: see mallopt(3).

    At the default threshold every activation causes new page faults, which take a fifth of a small model's time. The
    block is never written, so it uses no physical memory, and it has no effect on other allocators.
    """
    np.empty(_MMAP_THRESHOLD_BYTES, np.uint8)
