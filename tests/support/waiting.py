"""Polling with a timeout."""

import time

_POLL_INTERVAL_S = 0.01


def wait_until(condition, timeout_s=60):
    """Poll until `condition()` is truthy and return its value. Raises `TimeoutError` after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout_s} s")
        time.sleep(_POLL_INTERVAL_S)
    return value
