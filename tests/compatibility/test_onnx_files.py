"""ONNX files and online BatchNorm state written by release 62f07ee."""

import json
import zlib

import pytest


def run_predict(processes, *arguments):
    output = processes.start("fedbn-predict", *arguments, "--json").assert_success()
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def assert_outputs_match(actual_outputs, released_outputs, tolerance):
    for actual, released in zip(actual_outputs, released_outputs, strict=True):
        for key, value in released.items():
            assert actual[key] == pytest.approx(value, abs=tolerance), key


@pytest.mark.parametrize("name", ["table", "table-int8", "regression", "online", "image", "text", "words"])
def test_predict_matches_release_output(processes, expected, name):
    released = expected["predictions"][name]
    outputs = run_predict(processes, f"onnx/{name}.onnx", released["input"])
    # int8 kernels round differently on each instruction set.
    assert_outputs_match(outputs, released["outputs"], tolerance=0.05 if "int8" in name else 1e-5)


def test_predict_resumes_from_online_state(processes, release_directory, expected):
    # The file name holds the CRC-32 of the model's absolute path, which is different in this copy.
    (state_file,) = release_directory.glob("state/adapted/online/*.npz")
    state_file.rename(
        state_file.with_name(f"online.{zlib.crc32(bytes(release_directory / 'onnx/online.onnx')):08x}.npz")
    )
    released = expected["adapted_predictions"]
    outputs = run_predict(processes, "onnx/online.onnx", "data/shifted-series.npz", "--state-dir", "state/adapted")
    assert released[0]["drift"] > 1
    assert_outputs_match(outputs[: len(released)], released, tolerance=1e-3)
