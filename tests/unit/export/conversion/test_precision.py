import platform

import pytest

from export import Predictor
from export.conversion import precision
from tests.support.exports import export_digit_classifier


@pytest.mark.parametrize(
    ("speedup", "expected_precision", "expected_message"), [(0.8, "fp32", "0.80 x the speed"), (2, "int8", "2.00 x")]
)
def test_auto_selects_int8_only_when_faster(tmp_path, monkeypatch, speedup, expected_precision, expected_message):
    monkeypatch.setattr(precision, "measure_speedup", lambda *_: speedup)
    result = export_digit_classifier(tmp_path / "a.onnx", precision="auto")
    assert Predictor(result.path).metadata.precision == expected_precision
    assert expected_message in result.quantization_summary


def test_auto_selects_fp32_when_int8_is_less_accurate(tmp_path, monkeypatch):
    quantize_model = precision.quantize_model

    def quantize_with_constant_inputs(model, batches, profile):
        """Calibrate on constant inputs, so that the ranges clip the real activations."""
        return quantize_model(model, (0 * batch + 127 for batch in batches), profile)

    monkeypatch.setattr(precision, "quantize_model", quantize_with_constant_inputs)
    monkeypatch.setattr(precision, "measure_speedup", lambda *_: 2)
    result = export_digit_classifier(tmp_path / "a.onnx", precision="auto")
    assert result.metadata.precision == "fp32"
    assert result.quantization_summary.startswith("keeping fp32")
    assert "speed" not in result.quantization_summary


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the profiles must be for another CPU than this machine's")
@pytest.mark.parametrize(("profile", "expected_precision"), [("raspberry-pi-4", "fp32"), ("raspberry-pi-5", "int8")])
def test_auto_decides_by_instruction_set_when_profile_is_for_another_cpu(tmp_path, profile, expected_precision):
    result = export_digit_classifier(tmp_path / "a.onnx", precision="auto", profile=profile)
    assert result.metadata.precision == expected_precision
    assert "speed of fp32 here" not in result.quantization_summary
