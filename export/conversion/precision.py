"""Selects int8 or float32 by measuring both graphs on this machine and on the client's training data."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import onnx
from onnxruntime import InferenceSession, SessionOptions
from torch import nn

from edge_client.data.datasets import BatchDataset
from export.conversion.quantization import quantize_model
from export.conversion.sampling import iter_batches, sample_indices
from export.conversion.verification import serialize_model
from export.metadata import INPUT_NAME, LOGITS_NAME, Precision
from export.runtime.session import CPU_PROVIDER, open_session
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.models.reference import compute_outputs
from firmware_profiles.detect import resolve_profile
from firmware_profiles.profile import Profile

CALIBRATION_SAMPLE_COUNT = 256
EVALUATION_SAMPLE_COUNT = 768
MIN_SPEEDUP = 1.1
MAX_METRIC_DROP = 0.5
MIN_AGREEMENT = 80.0  # enforced even with `--precision int8`
_MIN_TIMING_DURATION_S = 0.3
_MIN_TIMING_COUNT = 5


@dataclass(frozen=True)
class QuantizationReport:
    profile: Profile
    speedup: float | None
    """The float32 latency divided by the int8 latency, at batch size 1. None if `profile` is for another CPU."""
    metric_drop: float
    """The decrease in agreement with the targets, in percentage points. Unlabeled data uses PyTorch's predictions."""
    agreement: float
    """The agreement with PyTorch's predictions, in percent."""

    def get_rejection_reason(self) -> str | None:
        """Return why `--precision auto` rejects the int8 graph, or None if it accepts it."""
        if self.metric_drop > MAX_METRIC_DROP:
            return f"int8 loses {self.metric_drop:.1f} points on this device's data; the maximum is {MAX_METRIC_DROP}"
        if self.speedup is None and self.profile.cpu != "aarch64-dotprod":
            return (
                f"int8 may be slower on the {self.profile.cpu} CPU of {self.profile.name}: export there to measure it"
            )
        if self.speedup is not None and self.speedup < MIN_SPEEDUP:
            return f"int8 runs at {self.speedup:.2f} x the speed of fp32 here; the minimum is {MIN_SPEEDUP} x"
        return None

    def __str__(self) -> str:
        speed = f"is made for {self.profile.cpu} and was not timed"
        if self.speedup is not None:
            speed = f"runs at {self.speedup:.2f} x the speed of fp32 here"
        return (
            f"int8 {speed}, scores {0 - self.metric_drop:+.1f} points, and agrees {self.agreement:.1f} % with PyTorch"
        )


def select_int8_model(
    fp32_model: onnx.ModelProto,
    model: nn.Module,
    data_config: DataConfig,
    dataset: BatchDataset,
    profile: Profile,
    precision: Precision,
) -> tuple[onnx.ModelProto | None, str]:
    """Return the int8 model, or None if `precision` is "auto" and rejects it, and a summary for the user."""
    try:
        int8_model, report = _quantize_and_evaluate(fp32_model, model, data_config, dataset, profile)
    except FedbnError as error:
        if precision == "int8":
            raise FedbnError(f"{error}: use --precision fp32") from error
        return None, f"keeping fp32: {error}"
    rejection_reason = report.get_rejection_reason()
    if rejection_reason and precision == "auto":
        return None, f"keeping fp32: {rejection_reason}"
    return int8_model, f"{report}{'; --precision auto would keep fp32' if rejection_reason else ''}"


def measure_speedup(baseline: InferenceSession, candidate: InferenceSession, inputs: np.ndarray) -> float:
    """Return the median latency ratio. Runs are interleaved, so that throttling and system load affect both equally."""

    def measure_latency_s(session: InferenceSession) -> float:
        session.run([LOGITS_NAME], {INPUT_NAME: inputs})  # warms the CPU caches after the other session's run
        started_at = time.perf_counter()
        session.run([LOGITS_NAME], {INPUT_NAME: inputs})
        return time.perf_counter() - started_at

    ratios: list[float] = []
    deadline = time.monotonic() + _MIN_TIMING_DURATION_S
    while len(ratios) < _MIN_TIMING_COUNT or time.monotonic() < deadline:
        ratios.append(measure_latency_s(baseline) / measure_latency_s(candidate))
    return statistics.median(ratios)


def _quantize_and_evaluate(
    fp32_model: onnx.ModelProto, model: nn.Module, data_config: DataConfig, dataset: BatchDataset, profile: Profile
) -> tuple[onnx.ModelProto, QuantizationReport]:
    """Calibrate and evaluate on disjoint subsets of `dataset`."""
    indices = sample_indices(dataset, CALIBRATION_SAMPLE_COUNT + EVALUATION_SAMPLE_COUNT)
    calibration_count = min(CALIBRATION_SAMPLE_COUNT, len(indices) // 2)
    calibration_batches = iter_batches(dataset, indices[:calibration_count], data_config.input_dtype)
    int8_model = quantize_model(fp32_model, (inputs for inputs, _ in calibration_batches), profile)
    thread_count, providers = profile.thread_count, profile.providers
    int8_bytes = serialize_model(int8_model, profile)
    is_for_this_cpu = profile.cpu in ("host", resolve_profile(None).cpu)
    if is_for_this_cpu:
        int8_session = open_session(int8_bytes, thread_count, providers, int8=True)
    else:
        options = SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")  # avoids an overflow that only x86 has
        int8_session = InferenceSession(int8_bytes, options, [CPU_PROVIDER])

    task_type = data_config.get_task_type()
    batch_results = []
    for inputs, batch_targets in iter_batches(dataset, indices[calibration_count:], data_config.input_dtype):
        expected = task_type.get_predictions(inputs, compute_outputs(model, inputs))
        actual = task_type.get_predictions(inputs, int8_session.run([LOGITS_NAME], {INPUT_NAME: inputs})[0])
        batch_results.append((actual, expected, expected if batch_targets is None else batch_targets))
    actual, expected, targets = (np.concatenate(column) for column in zip(*batch_results, strict=True))
    agreement = task_type.measure_agreement(actual, expected)
    if not agreement >= MIN_AGREEMENT:
        raise FedbnError(
            f"the int8 model agrees only {agreement:.0f} % with PyTorch, below the minimum of {MIN_AGREEMENT:.0f} %"
        )
    metric_drop = task_type.measure_agreement(expected, targets) - task_type.measure_agreement(actual, targets)
    speedup = None
    if is_for_this_cpu:
        fp32_session = open_session(serialize_model(fp32_model, profile), thread_count, providers)
        speedup = measure_speedup(fp32_session, int8_session, inputs[:1])
    return int8_model, QuantizationReport(profile, speedup, metric_drop, agreement)
