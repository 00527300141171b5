"""GPU providers are simulated below onnxruntime's Python layer, which contains its fallback logic."""

import numpy as np
import onnxruntime
import pytest

from export import Predictor
from export.adaptation.online_graph import WINDOW_SIZE
from export.runtime.session import CPU_PROVIDER, MAX_BATCH_SIZE, TENSORRT_PROVIDER
from tests.support.onnx_files import write_color_classifier

CUDA_PROVIDER = "CUDAExecutionProvider"
GPU_PROVIDERS = [TENSORRT_PROVIDER, CUDA_PROVIDER]


def simulate_providers(monkeypatch, failure=None):
    """Make both GPU providers available, with TensorRT failing as `failure` says. Return the list of sessions."""
    sessions = []

    class SimulatedSession(onnxruntime.InferenceSession):
        def __init__(self, *arguments, **options):
            self.batch_sizes = []
            sessions.append(self)
            super().__init__(*arguments, **({} if failure == "raises in old release" else options))

        def _create_inference_session(self, providers, *arguments):
            super()._create_inference_session([CPU_PROVIDER], *arguments)
            self.provider_options = dict(provider for provider in providers if isinstance(provider, tuple))
            self._fallback_providers = [CPU_PROVIDER]
            if failure and TENSORRT_PROVIDER in self.provider_options:
                if failure.startswith("raises"):
                    raise RuntimeError("no engine")
            else:
                self._providers = list(self.provider_options) or [CPU_PROVIDER]

        def run(self, output_names, feed):
            self.batch_sizes.append(len(feed["input"]))
            return super().run(output_names, feed)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [*GPU_PROVIDERS, CPU_PROVIDER])
    monkeypatch.setattr(onnxruntime, "InferenceSession", SimulatedSession)
    return sessions


@pytest.mark.parametrize("failure", ["raises", "raises in old release", "is skipped"])
def test_session_falls_back_from_tensorrt_to_cuda_without_printing(tmp_path, monkeypatch, capsys, caplog, failure):
    sessions = simulate_providers(monkeypatch, failure)
    Predictor(write_color_classifier(tmp_path / "a.onnx"), providers=GPU_PROVIDERS)
    assert sessions[-1].get_providers() == [CUDA_PROVIDER, CPU_PROVIDER]
    assert capsys.readouterr().out == ""
    assert f"trying {CUDA_PROVIDER}" in caplog.text


def test_tensorrt_profile_covers_every_batch(tmp_path, monkeypatch):
    sessions = simulate_providers(monkeypatch)
    predictor = Predictor(write_color_classifier(tmp_path / "a.onnx"), providers=GPU_PROVIDERS)
    inputs = np.random.default_rng(0).uniform(0, 255, (40, 3, 8, 8))
    np.testing.assert_allclose(predictor.logits(inputs), inputs.mean((2, 3)) / 50, rtol=1e-5)
    options = sessions[-1].provider_options[TENSORRT_PROVIDER]
    shapes = [options[f"trt_profile_{bound}_shapes"] for bound in ("min", "opt", "max")]
    assert shapes == ["input:1x3x8x8", "input:1x3x8x8", "input:16x3x8x8"]
    assert sessions[-1].batch_sizes == [16, 16, 8]
    assert WINDOW_SIZE <= MAX_BATCH_SIZE


def test_tensorrt_cache_is_keyed_by_content(tmp_path, monkeypatch):
    sessions, cache_paths = simulate_providers(monkeypatch), []
    for round_number in "112":
        path = write_color_classifier(tmp_path / "a.onnx", round=round_number)
        Predictor(path, state_dir=tmp_path, providers=GPU_PROVIDERS)
        cache_paths.append(sessions[-1].provider_options[TENSORRT_PROVIDER]["trt_engine_cache_path"])
    assert cache_paths[0] == cache_paths[1] != cache_paths[2]
