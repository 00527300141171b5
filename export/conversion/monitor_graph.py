"""Converts a classifier's input monitor to a separate ONNX model, which the exported file holds as metadata.

An additional output of the main graph would break the programs that unpack all of its outputs.
"""

import base64

import torch

from export.conversion.tracing import trace_with_torchscript
from export.conversion.verification import serialize_model, verify_frozen_graph
from export.runtime.session import open_session
from fedbn.config.data import DataConfig
from fedbn.models.anomaly.input_monitor import restore_input_monitor
from fedbn.tensors import Tensors
from firmware_profiles.profile import Profile


def encode_input_monitor(data_config: DataConfig, reference: Tensors, profile: Profile) -> str:
    """Return the verified monitor in `reference` as a base64 ONNX model, or an empty string if there is none."""
    if (monitor := restore_input_monitor(data_config, reference)) is None:
        return ""
    modality = data_config.get_modality()
    example_inputs = torch.tensor(modality.make_dummy_inputs(3))
    content = serialize_model(
        trace_with_torchscript(monitor, example_inputs, profile.opset, fold_constants=True), profile
    )
    verify_frozen_graph(open_session(content, thread_count=1), monitor, modality, {})
    return base64.b64encode(content).decode()
