"""Exported files in onnxruntime 1.17, the version that JetPack 5 provides."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.brokers import find_executable
from tests.support.exports import (
    apply_fog,
    export_digit_classifier,
    get_digit_classifier,
    load_digit_splits,
    run_pytorch,
)

REPOSITORY_ROOT = Path(__file__).parents[2]
INFERENCE_SCRIPT = """
import sys, numpy, onnxruntime
from export import Predictor
assert onnxruntime.__version__.startswith("1.17."), onnxruntime.__version__
numpy.save(sys.argv[3], Predictor(sys.argv[1]).logits(numpy.load(sys.argv[2])))
"""


@pytest.mark.parametrize("options", [{"bn": "frozen"}, {"bn": "online"}, {"precision": "int8"}], ids=str)
@pytest.mark.parametrize(("profile", "opset", "ir_version"), [("jetson-xavier-nx", 20, 9), ("jetson-nano", 14, 7)])
def test_export_for_older_jetson_runs_in_onnxruntime_1_17(tmp_path, profile, opset, ir_version, options):
    python = find_executable(REPOSITORY_ROOT / ".venv-old-onnxruntime/bin/python")
    path = export_digit_classifier(tmp_path / "a.onnx", profile=profile, **options).path
    onnx.checker.check_model(path, full_check=True)
    onnx_model = onnx.load(path)
    assert ([entry.version for entry in onnx_model.opset_import], onnx_model.ir_version) == ([opset], ir_version)

    _, images, labels = load_digit_splits()
    input_path, output_path = tmp_path / "inputs.npy", tmp_path / "logits.npy"
    np.save(input_path, np.r_[images[:100], apply_fog(images)])
    subprocess.run([python, "-c", INFERENCE_SCRIPT, path, input_path, output_path], check=True, cwd=REPOSITORY_ROOT)
    logits = np.load(output_path)
    tolerance = 1 if "precision" in options else 1e-3
    np.testing.assert_allclose(logits[:100], run_pytorch(get_digit_classifier(), images[:100]), atol=tolerance)
    assert (np.mean(logits[100:].argmax(1) == labels) > 0.85) == (options.get("bn") == "online")
