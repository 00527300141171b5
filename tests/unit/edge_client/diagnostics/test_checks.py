import os

import pytest

from edge_client.diagnostics.checks import check_clock, check_onnxruntime, check_torch
from firmware_profiles.detect import resolve_profile

# This is how torch behaves when it was compiled for NumPy 1 and NumPy 2 is installed.
NUMPY_MISMATCH_SOURCE = """
import torch
def raise_error(array):
    raise RuntimeError("Numpy is not available")
torch.from_numpy = raise_error
"""
# onnxruntime then accepts the providers, and opens the session without them.
UNLOADABLE_PROVIDER_SOURCE = """
import onnxruntime
onnxruntime.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
"""


@pytest.fixture
def run_in_probe(tmp_path, monkeypatch):
    """Return a function that makes the probe's process execute `source` at startup."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "sitecustomize.py").write_text


def test_check_torch_reports_problem_when_numpy_conversion_fails(run_in_probe):
    run_in_probe(NUMPY_MISMATCH_SOURCE)
    (result,) = check_torch(resolve_profile("generic"))
    assert result.level == "problem"
    assert "numpy<2" in result.remedy


def test_check_onnxruntime_names_each_provider_that_does_not_run(run_in_probe):
    run_in_probe(UNLOADABLE_PROVIDER_SOURCE)
    (result,) = check_onnxruntime(resolve_profile("jetson-orin-nano"))
    assert result.level == "warning"
    assert "on CPUExecutionProvider, but not on TensorrtExecutionProvider (not installed), CUDAExec" in result.message


def test_check_clock_reports_problem_when_time_precedes_installation():
    (result,) = check_clock(86_400 * 365)
    assert result.level == "problem"
    assert "set-ntp" in result.remedy
