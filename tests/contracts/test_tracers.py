"""Each ONNX exporter must work with the installed torch and onnxscript, although only the first is normally used."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from export.conversion.tracing import TRACERS


@pytest.mark.parametrize("trace", TRACERS, ids=lambda trace: trace.__name__)
def test_tracer_output_matches_pytorch_at_another_batch_size(trace):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 2)).eval()
    onnx_model = trace(model, torch.rand(2, 3, 8, 8), 18, fold_constants=True)
    onnx_model.ir_version = 8
    inputs = torch.rand(5, 3, 8, 8)
    (logits,) = onnxruntime.InferenceSession(onnx_model.SerializeToString()).run(None, {"input": inputs.numpy()})
    np.testing.assert_allclose(logits, model(inputs).detach().numpy(), atol=1e-5)
