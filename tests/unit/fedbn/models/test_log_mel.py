import numpy as np
import onnx
import pytest
import torch
from onnxruntime import InferenceSession

from edge_client.data.datasets import ArrayDataset
from export.conversion.tracing import trace_with_torchscript
from fedbn.models.log_mel import LogMelSpectrogram
from tests.support.audio import WINDOW_LENGTH, export_untrained_model, make_noise, make_tone


def compute_log_mel(samples, sample_rate=16_000):
    return LogMelSpectrogram(sample_rate)(torch.tensor(samples, dtype=torch.float32)[None])[0].numpy()


def test_log_mel_of_white_noise_equals_its_variance_in_each_band():
    power = np.exp(compute_log_mel(np.random.default_rng(0).normal(0, 0.1, 320_000))).mean(1)
    np.testing.assert_allclose(power, 0.01, rtol=0.15)


@pytest.mark.parametrize("band_index", [5, 30, 54])
def test_log_mel_peaks_in_band_centered_on_tone(band_index):
    min_mel, max_mel = 1127 * np.log1p(np.array([20, 7200]) / 700)
    centers_hz = 700 * np.expm1(np.linspace(min_mel, max_mel, 57)[1:-1] / 1127)
    assert set(compute_log_mel(make_tone(centers_hz[band_index], 0.2, 16_000)).argmax(0)) == {band_index}


def test_log_mel_is_finite_for_silence_and_shifts_uniformly_with_gain():
    assert np.isfinite(compute_log_mel(np.zeros(1600))).all()
    padded_tone = np.pad(make_tone(440, 0.1, 16_000), 2000)
    np.testing.assert_allclose(compute_log_mel(padded_tone) - compute_log_mel(padded_tone / 10), np.log(100), atol=0.01)


@pytest.mark.parametrize("sample_rate", [1000, 22_050, 48_000])
def test_exported_matrix_transform_matches_fft_at_opset_13(sample_rate):
    module = LogMelSpectrogram(sample_rate)
    tone = make_tone(200, 0.3, sample_rate).astype(np.float32)
    samples = np.stack([tone, make_noise(len(tone))])
    graph = trace_with_torchscript(module, torch.zeros(3, len(tone)), 13, fold_constants=True)
    (actual,) = InferenceSession(graph.SerializeToString()).run(None, {"input": samples})
    np.testing.assert_allclose(actual, module(torch.from_numpy(samples)), atol=2e-3)


def test_int8_export_quantizes_convolutions_but_not_front_end(tmp_path):
    dataset = ArrayDataset(make_noise(32 * WINDOW_LENGTH).reshape(32, -1))
    nodes = onnx.load(export_untrained_model(tmp_path / "a.onnx", precision="int8", dataset=dataset)).graph.node
    dequantized_names = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    quantized_operators = [node.op_type for node in nodes if dequantized_names.intersection(node.input)]
    assert quantized_operators.count("Conv") == 5 and "MatMul" not in quantized_operators
