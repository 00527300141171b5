"""Selects a batch size that fits in memory, so that a client rejects a task instead of running out of memory."""

import logging

from fedbn.errors import InsufficientMemoryError

logger = logging.getLogger(__name__)

# Multiplier of the saved activations, which covers their gradients, kernel workspaces and allocator fragmentation.
_ACTIVATION_OVERHEAD = 2.5
_MIB = 1 << 20


def select_batch_size(
    requested_size: int, min_size: int, *, fixed_bytes: int, bytes_per_sample: int, available_bytes: int
) -> int:
    """Halve `requested_size` until training fits in `available_bytes`. Raise an error if `min_size` does not fit.

    Halving keeps the result stable under small changes of `available_bytes`.
    """
    size = requested_size
    while (required_bytes := fixed_bytes + _ACTIVATION_OVERHEAD * bytes_per_sample * size) > available_bytes:
        if size <= min_size:
            raise InsufficientMemoryError(
                f"this model needs about {required_bytes / _MIB:.0f} MiB more even at batch {size}, and "
                f"{max(available_bytes, 0) / _MIB:.0f} MiB is free within the profile's budget: "
                "choose a smaller model or input, stop other programs, or use a profile with a larger budget"
            )
        size = max(size // 2, min_size)
    if size < requested_size:
        logger.warning(
            "batch %d does not fit in the %.0f MiB that is free: using %d", requested_size, available_bytes / _MIB, size
        )
    return size
