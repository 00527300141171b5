"""Builds a verified float32 graph from a PyTorch module."""

import logging
from dataclasses import dataclass

import onnx
import torch
from onnxruntime import InferenceSession
from torch import nn

from export.adaptation.online_graph import OnlineGraph
from export.conversion.bn_folding import fold_batch_norms
from export.conversion.online_bn import convert_to_online
from export.conversion.tracing import TRACERS
from export.conversion.verification import serialize_model, verify_frozen_graph, verify_online_graph
from export.metadata import LOGITS_NAME, StateShape
from export.runtime.session import open_session, summarize_error
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.tensors import Tensors
from firmware_profiles.profile import Profile

logger = logging.getLogger(__name__)

_TRACE_BATCH_SIZE = 3  # not in `verification.BATCH_SIZES`, so that a batch size traced as a constant is detected


@dataclass(frozen=True)
class VerifiedGraph:
    onnx_model: onnx.ModelProto
    session: InferenceSession
    max_relative_error: float
    state_shape: StateShape | None


def build_verified_graph(
    model: nn.Module, data_config: DataConfig, profile: Profile, reference: Tensors, *, online: bool
) -> VerifiedGraph:
    """Return the graph from the first of `TRACERS` that passes verification, or raise `FedbnError`."""
    example_inputs = torch.tensor(data_config.get_modality().make_dummy_inputs(_TRACE_BATCH_SIZE))
    error_messages = []
    for trace_model in TRACERS:
        try:
            onnx_model = trace_model(model, example_inputs, profile.opset, fold_constants=not online)
            return _rewrite_and_verify_graph(onnx_model, model, data_config, profile, reference, online)
        except Exception as error:  # the user's model, torch, onnx and onnxruntime can raise any exception type
            logger.debug("%s failed", trace_model.__name__, exc_info=True)
            error_messages.append(summarize_error(error.__cause__ or error))
    raise FedbnError(
        f"the model cannot be exported for {profile.name} ({'; and '.join(dict.fromkeys(error_messages))}): "
        f"it must use only operators of ONNX opset {profile.opset}, and accept any batch size"
    )


def _rewrite_and_verify_graph(
    onnx_model: onnx.ModelProto,
    model: nn.Module,
    data_config: DataConfig,
    profile: Profile,
    reference: Tensors,
    online: bool,
) -> VerifiedGraph:
    _set_output_shape(onnx_model, data_config.output_shape)
    state_shape = None
    if online:
        state_shape = convert_to_online(onnx_model)
    else:
        fold_batch_norms(onnx_model)
    session = open_session(serialize_model(onnx_model, profile), profile.thread_count)
    modality = data_config.get_modality()
    if state_shape is None:
        max_relative_error = verify_frozen_graph(session, model, modality, reference)
    else:
        max_relative_error = verify_online_graph(OnlineGraph(session, state_shape), model, modality, reference)
    return VerifiedGraph(onnx_model, session, max_relative_error, state_shape)


def _set_output_shape(onnx_model: onnx.ModelProto, output_shape: tuple[int, ...]) -> None:
    """Declare `output_shape` on the graph's output, since tracing can leave static dimensions unknown."""
    shape: list[str | int] = ["batch", *output_shape]
    onnx_model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(LOGITS_NAME, onnx.TensorProto.FLOAT, shape))
