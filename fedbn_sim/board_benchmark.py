"""Measures one client's training and prediction on this machine, for `edge-client benchmark`."""

import platform
import resource
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np
import torch

from edge_client.data.datasets import ArrayDataset, DatasetSplits, select_subset
from edge_client.data.load import load_data
from edge_client.training.trainer import Trainer
from export.conversion.pipeline import export_module
from export.metadata import Provenance
from export.runtime.predictor import Predictor
from fedbn.allocator import raise_mmap_threshold
from fedbn.formatting import escape_control_characters
from fedbn.model_factory import convert_for_inference, restore_model
from fedbn.task import Task
from firmware_profiles.detect import read_device_tree_property
from firmware_profiles.profile import Profile

_CLIENT_ID = "benchmark"
# Round 1 includes one-time work, and can be a closed-form round. Round 2 is representative of the others.
_ROUND_COUNT = 2
_DISTINCT_SAMPLE_COUNT = 32
_MIN_FRAME_COUNT = 5
_MIN_PREDICTION_DURATION_S = 1.0


class BenchmarkResult(msgspec.Struct, frozen=True, kw_only=True):
    """The output of `edge-client benchmark --json`. Training times exclude encoding, commits and the network."""

    board: str
    profile: str
    thread_count: int
    versions: dict[str, str]
    model: str
    sample_count: int
    batch_size: int
    step_count: int
    setup_s: float
    """Loading the data, building the model and computing any cached features."""
    first_round_s: float
    round_s: float
    run_s: float
    """The estimate for all rounds of the task."""
    peak_memory_mib: float
    """The peak resident set size of the process during training."""
    frame_ms: float
    """The median inference time of the exported float32 file at batch size 1, without decoding."""


def run_benchmark(
    task: Task, profile: Profile, data_path: str | None, sample_count: int, model_source: str | None
) -> BenchmarkResult:
    """Train on `data_path`, or else on `sample_count` synthetic samples; then export the model and predict.

    The weights are random even if the task names pretrained ones, which does not change the amount of work.
    """
    raise_mmap_threshold()
    task = task.with_overrides(rounds={"count": max(task.rounds.count, _ROUND_COUNT)})
    started_at = time.perf_counter()
    data = load_data(task.data, data_path) if data_path else _make_synthetic_data(task, sample_count)
    trainer = Trainer(task, data, client_id=_CLIENT_ID, model=model_source, profile=profile)
    tensors = trainer.get_tensors()
    shared_tensors = {
        info.name: tensors[info.name].copy() for info in trainer.signature if trainer.method.is_shared(info)
    }
    timestamps = [started_at, time.perf_counter()]
    for round_number in range(1, _ROUND_COUNT + 1):
        train_result = trainer.train_round(round_number, shared_tensors)
        timestamps.append(time.perf_counter())
    setup_s, first_round_s, round_s = np.diff(timestamps).tolist()
    peak_memory_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return BenchmarkResult(
        board=read_device_tree_property("model") or platform.machine(),
        profile=profile.name,
        thread_count=profile.thread_count,
        versions={
            "python": platform.python_version(),
            "fedbn-edge": version("fedbn-edge"),
            "torch": str(torch.__version__),
        },
        model=task.model.name,
        sample_count=train_result.sample_count,
        batch_size=trainer.batch_size,
        step_count=train_result.step_count,
        setup_s=setup_s,
        first_round_s=first_round_s,
        round_s=round_s,
        run_s=setup_s + first_round_s + (task.rounds.count - 1) * round_s,
        peak_memory_mib=peak_memory_mib,
        frame_ms=1000 * _measure_frame_time_s(trainer, profile, model_source),
    )


def format_result(result: BenchmarkResult) -> str:
    rows = {
        "board": f"{result.board}, profile {result.profile}, {result.thread_count} thread(s)",
        "versions": ", ".join(f"{name} {number}" for name, number in result.versions.items()),
        "task": f"{result.model}, {result.sample_count:,} samples, {result.step_count} steps of {result.batch_size}",
        "setup": f"{result.setup_s:.2f} s",
        "round": f"{result.round_s:.2f} s (the first: {result.first_round_s:.2f} s)",
        "whole run": f"about {result.run_s:,.0f} s of training, without transfers",
        "peak memory": f"{result.peak_memory_mib:,.0f} MiB",
        "prediction": f"{result.frame_ms:.3g} ms per sample",
    }
    return "\n".join(f"{name:<13}{escape_control_characters(text)}" for name, text in rows.items())


def _make_synthetic_data(task: Task, sample_count: int) -> DatasetSplits:
    """Return `sample_count` samples that repeat a few distinct ones, so that they add little to the peak memory."""
    distinct_count = max(_DISTINCT_SAMPLE_COUNT, min(sample_count, task.data.output_size))
    inputs = task.data.get_modality().make_dummy_inputs(distinct_count)
    logits = np.random.default_rng(0).standard_normal((distinct_count, *task.data.output_shape), np.float32)
    dataset = ArrayDataset(inputs, task.data.get_task_type().get_predictions(inputs, logits))
    return DatasetSplits(select_subset(dataset, np.arange(sample_count) % distinct_count))


def _measure_frame_time_s(trainer: Trainer, profile: Profile, model_source: str | None) -> float:
    task = trainer.task
    model = convert_for_inference(task, restore_model(task, model_source, trainer.get_tensors(), {}))
    inputs = task.data.get_modality().make_dummy_inputs(1)
    with tempfile.TemporaryDirectory(prefix="fedbn-") as directory:
        provenance = Provenance(_CLIENT_ID, task.name, "", _ROUND_COUNT)
        predictor = Predictor(export_module(model, task.data, Path(directory, "model.onnx"), provenance, profile).path)
        timestamps = [time.perf_counter()]
        while len(timestamps) <= _MIN_FRAME_COUNT or timestamps[-1] - timestamps[0] < _MIN_PREDICTION_DURATION_S:
            predictor.logits(inputs)
            timestamps.append(time.perf_counter())
    return statistics.median(np.diff(timestamps).tolist())
