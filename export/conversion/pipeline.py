"""Converts a trained module to a verified ONNX file. Does not depend on the client's store."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import onnx
import torch
from torch import nn

from edge_client.data.datasets import BatchDataset
from export.adaptation.online_graph import OnlineGraph
from export.adaptation.source_profile import fit_source_profile
from export.conversion.detection_output import add_detection_output
from export.conversion.fp32_graph import build_verified_graph
from export.conversion.monitor_graph import encode_input_monitor
from export.conversion.sampling import iter_batches, sample_indices
from export.conversion.verification import serialize_model
from export.metadata import BatchNormMode, ModelMetadata, Precision, Provenance, SourceStatistics
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError, suggest_choice
from fedbn.models.introspection import find_tracking_batch_norms
from fedbn.storage.atomic import atomic_write, write_private_file
from fedbn.tensors import Tensors
from firmware_profiles.profile import Profile

MIN_SAMPLE_COUNT = 16
SOURCE_PROFILE_SAMPLE_COUNT = 512


@dataclass(frozen=True)
class ExportResult:
    path: Path
    metadata: ModelMetadata
    max_relative_error: float
    """The maximum difference between the float32 graph and PyTorch, as a fraction of the largest output."""
    quantization_summary: str | None = None
    """The int8 measurements, or the reason why int8 was rejected."""


def export_module(
    model: nn.Module,
    data_config: DataConfig,
    output: Path,
    provenance: Provenance,
    profile: Profile,
    *,
    bn: BatchNormMode = "frozen",
    precision: Precision = "fp32",
    dataset: BatchDataset | None = None,
    reference: Tensors | None = None,
    before_write: Callable[[bytes, ModelMetadata], None] = lambda content, metadata: None,
) -> ExportResult:
    """Write `model`, which must be on the CPU and in evaluation mode, to `output`.

    `dataset` is the client's training data. It is required unless `bn` is "frozen" and `precision` is "fp32".
    `reference` is the result of `record_reference` that the client saved, if any. The graph must reproduce its outputs.
    `before_write` receives the verified file, and can raise to leave `output` unchanged.
    """
    validate_options(data_config, output, bn, precision)
    sample_count = len(dataset or ())
    if needs_dataset(bn, precision) and sample_count < MIN_SAMPLE_COUNT:
        raise FedbnError(
            f"--bn {bn} --precision {precision} needs at least {MIN_SAMPLE_COUNT} samples, "
            f"not {sample_count}: pass more with --data (labels are not needed)"
        )
    if bn == "online" and not find_tracking_batch_norms(model):
        raise FedbnError("this model has no BatchNorm statistics to adapt: export it with --bn frozen")
    if any(tensor.isnan().any() for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor)):
        raise FedbnError("the model contains NaN, so training diverged: train again with a lower train.lr")

    graph = build_verified_graph(model, data_config, profile, reference or {}, online=bn == "online")
    onnx_model, int8_model, source_statistics, quantization_summary = graph.onnx_model, None, None, None
    if dataset is not None and graph.state_shape is not None:
        online_graph = OnlineGraph(graph.session, graph.state_shape)
        source_statistics = _measure_source_statistics(online_graph, data_config, dataset)
    elif precision != "fp32" and data_config.get_task_type().detects_anomalies:
        quantization_summary = "keeping fp32: int8 would clip anomalies to the range of normal data"
    elif dataset is not None and precision != "fp32":
        from export.conversion.precision import select_int8_model  # onnxruntime's quantizer is slow to import

        int8_model, quantization_summary = select_int8_model(
            onnx_model, model, data_config, dataset, profile, precision
        )
        if int8_model is not None:
            onnx_model = int8_model
    if data_config.get_task_type().has_box_targets:
        add_detection_output(onnx_model, data_config.input_shape)
    metadata = ModelMetadata(
        **msgspec.structs.asdict(provenance),
        data=data_config.model_dump(mode="json"),
        profile=profile.name,
        providers=list(profile.providers),
        max_threads=profile.max_threads,
        bn=bn,
        precision="fp32" if int8_model is None else "int8",
        state_shape=graph.state_shape,
        source_statistics=source_statistics,
        input_monitor=encode_input_monitor(data_config, reference or {}, profile),
    )
    onnx_model.producer_name, onnx_model.producer_version = "fedbn-edge", ""
    onnx.helper.set_model_props(onnx_model, metadata.to_properties(data_config.get_task_type().output_names))
    content = serialize_model(onnx_model, profile)
    before_write(content, metadata)
    _write_model_file(output, content)
    return ExportResult(output, metadata, graph.max_relative_error, quantization_summary)


def needs_dataset(bn: str, precision: str) -> bool:
    return bn != "frozen" or precision != "fp32"


def validate_options(data_config: DataConfig, output: Path, bn: str, precision: str) -> None:
    """Raise `FedbnError` if `output`, `bn` or `precision` is invalid. Needs neither the model nor the dataset."""
    for name, value, choices in (("bn", bn, get_args(BatchNormMode)), ("precision", precision, get_args(Precision))):
        if value not in choices:
            raise FedbnError(f"{name} cannot be {value!r}, {suggest_choice(str(value), choices)}")
    if data_config.get_task_type().detects_anomalies and (bn == "online" or precision == "int8"):
        raise FedbnError(
            "--bn online would adapt to a lasting anomaly, and --precision int8 would clip it to the range of normal "
            "data: export an anomaly detector without these options"
        )
    if bn == "online" and precision != "fp32":
        raise FedbnError(
            f"--bn online cannot be combined with --precision {precision}, because int8 ranges are valid only for the "
            "statistics that they were calibrated with: remove one of the two options"
        )
    if bn == "online" and not data_config.get_modality().supports_online_bn:
        task_name = data_config.get_task_type().name
        raise FedbnError(
            f"--bn online does not support data.kind = {data_config.kind!r} with {task_name}: use --bn frozen"
        )
    if output.exists() and not output.is_file():
        raise FedbnError(f"{output} is not a regular file: pass a file name to -o, such as model.onnx")
    if not output.parent.is_dir():
        raise FedbnError(f"the directory {output.parent} does not exist: create it, or pass another path to -o")


def _measure_source_statistics(graph: OnlineGraph, data_config: DataConfig, dataset: BatchDataset) -> SourceStatistics:
    dataset_indices = sample_indices(dataset, SOURCE_PROFILE_SAMPLE_COUNT)

    def load_frames(frame_indices: np.ndarray) -> np.ndarray:
        batches = iter_batches(dataset, dataset_indices[frame_indices], data_config.input_dtype)
        return np.concatenate([inputs for inputs, _ in batches])

    return fit_source_profile(graph, load_frames, len(dataset_indices), data_config.get_task_type().group_outputs)


def _write_model_file(output: Path, content: bytes) -> None:
    """Write `content` to `output` atomically, preserving the mode and group of an existing file.

    A new file has mode 0600, because it contains the client's BatchNorm statistics.
    """
    resolved_path = output.resolve()
    try:
        with atomic_write(resolved_path) as temporary_path:
            write_private_file(temporary_path, content)
            with suppress(FileNotFoundError, PermissionError):
                existing_status = resolved_path.stat()
                os.chown(temporary_path, -1, existing_status.st_gid)
                temporary_path.chmod(stat.S_IMODE(existing_status.st_mode))
    except OSError as error:
        raise FedbnError(
            f"cannot write {output}: {error.strerror}; free disk space, or pass another path to -o"
        ) from error
