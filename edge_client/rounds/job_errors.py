"""Derives the error code and the retry policy of a failed job from the type of its exception."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from fedbn.errors import (
    DataError,
    DivergenceError,
    FedbnError,
    InsufficientMemoryError,
    ModelError,
    NormSharingError,
    PlainUpdatesError,
    PrivacyError,
    StorageError,
    TrainingError,
)
from fedbn.protocol import ErrorCode
from fedbn.storage.checkpoints import CorruptCheckpointError

_MAX_CONSECUTIVE_FAILURES = 3
_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_CODE_BY_TYPE: dict[type[FedbnError], ErrorCode] = {
    NormSharingError: "share_norm",
    PlainUpdatesError: "plain_updates",
    PrivacyError: "privacy",
    ModelError: "model",
    DataError: "data",
    TrainingError: "training",
    DivergenceError: "diverged",
    InsufficientMemoryError: "memory",
    StorageError: "disk",
    CorruptCheckpointError: "disk",
}


class JobError(FedbnError):
    """A job has failed. Only `code` is sent to the coordinator, because `message` may contain private data."""

    def __init__(self, code: ErrorCode, message: str, *, is_fatal: bool) -> None:
        super().__init__(message)
        self.code: ErrorCode = code
        self.is_fatal = is_fatal


@contextmanager
def convert_errors(default_type: type[FedbnError], os_error_type: type[FedbnError]) -> Iterator[None]:
    """Re-raise each exception as a type that has an error code, unless it already has one.

    An allocation failure and a full disk have their own types. Any other `OSError` becomes `os_error_type`, and any
    other exception becomes `default_type`.
    """
    try:
        yield
    except Exception as error:
        if _find_code(error) is not None:
            raise
        description = str(error) if isinstance(error, FedbnError) else f"{type(error).__name__}: {error}"
        if _is_allocation_failure(error):
            raise InsufficientMemoryError(f"out of memory ({description}): lower train.batch_size") from error
        if not isinstance(error, OSError):
            raise default_type(description) from error
        if error.errno in _WRITE_ERRNOS or os_error_type is StorageError:
            raise StorageError(f"{error}: the previous checkpoint is intact; free some disk space") from error
        raise os_error_type(description) from error


class RetryPolicy:
    """Retries a `StorageError` indefinitely, and a possibly transient failure `_MAX_CONSECUTIVE_FAILURES` times."""

    def __init__(self) -> None:
        self._consecutive_failure_count = 0

    def record_success(self) -> None:
        self._consecutive_failure_count = 0

    def record_failure(self, error: FedbnError) -> JobError:
        """Return the `JobError` for `error`, which `convert_errors` has raised."""
        code = _find_code(error) or "training"
        if isinstance(error, StorageError):
            return JobError(code, str(error), is_fatal=False)
        self._consecutive_failure_count += 1
        is_transient = code in ("training", "diverged") or _is_allocation_failure(error.__cause__)
        is_fatal = not is_transient or self._consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES
        return JobError(code, str(error), is_fatal=is_fatal)


def _find_code(error: Exception) -> ErrorCode | None:
    return next((code for error_type, code in _CODE_BY_TYPE.items() if isinstance(error, error_type)), None)


def _is_allocation_failure(error: BaseException | None) -> bool:
    # torch is not imported here. Its CUDA allocator raises `OutOfMemoryError`, and its CPU allocator `RuntimeError`.
    is_torch_failure = isinstance(error, RuntimeError) and (
        type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    )
    return is_torch_failure or isinstance(error, MemoryError)
