import errno

import numpy as np
import pytest
import torch

from edge_client.rounds.job_errors import RetryPolicy, convert_errors
from fedbn.errors import DataError, DivergenceError, FedbnError, ModelError, TrainingError


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("failing_call", "expected_code", "expected_fatal_flags"),
    [
        (lambda: np.empty(1 << 60, np.uint8), "memory", [False, False, True]),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "memory", [False, False, True]),
        (lambda: raise_error(torch.OutOfMemoryError("CUDA")), "memory", [False, False, True]),
        (lambda: raise_error(RuntimeError("unsupported memory format")), "training", [False, False, True]),
        (lambda: raise_error(DivergenceError("NaN")), "diverged", [False, False, True]),
        (lambda: raise_error(ModelError("wrong output shape")), "model", [True] * 3),
        (lambda: raise_error(PermissionError(errno.EACCES, "Permission denied")), "data", [True] * 3),
        (lambda: raise_error(OSError(errno.ENOSPC, "No space left on device")), "disk", [False] * 3),
    ],
)
def test_code_and_retries_depend_on_exception_type(failing_call, expected_code, expected_fatal_flags):
    with pytest.raises(FedbnError) as exception_info, convert_errors(TrainingError, os_error_type=DataError):
        failing_call()
    policy = RetryPolicy()
    job_errors = [policy.record_failure(exception_info.value) for _ in range(3)]
    assert {job_error.code for job_error in job_errors} == {expected_code}
    assert [job_error.is_fatal for job_error in job_errors] == expected_fatal_flags
