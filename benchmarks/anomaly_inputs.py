"""Makes the inputs that a broken sensor produces, and measures how many of them a classifier's monitor flags."""

import time
from base64 import b64decode
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measurement import measure_seconds

from edge_client.data.datasets import BatchDataset
from edge_client.data.load import load_data
from export.conversion.fp32_graph import build_verified_graph
from export.conversion.monitor_graph import encode_input_monitor
from export.metadata import INPUT_NAME
from export.runtime.session import open_session
from fedbn.config.data import DataConfig
from fedbn.models.anomaly.input_monitor import fit_input_monitor, restore_input_monitor
from fedbn.models.factory import build_built_in_model
from fedbn.models.registry import list_models
from fedbn.task_types.anomaly_detection import ALARM_THRESHOLD
from fedbn.token_ids import FIRST_WORD, LINE_START
from firmware_profiles.detect import resolve_profile

_FAULT_COUNT = 20
_TIMING_COUNT = 100
_HUM_CYCLES_PER_STEP = (50 / 12_000, 60 / 8000)


def make_faults(config: DataConfig, inputs: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return flat, saturated and noise inputs on the scale of the real `inputs`. Many are within their range."""
    shape = (_FAULT_COUNT, *inputs.shape[1:])
    samples = inputs[rng.integers(len(inputs), size=_FAULT_COUNT)].astype(np.float32)

    def combine(first: np.ndarray | float, second: np.ndarray | float) -> np.ndarray:
        is_first = (np.arange(_FAULT_COUNT) % 2 == 0).reshape(-1, *[1] * (len(shape) - 1))
        return np.broadcast_to(np.where(is_first, first, second), shape)

    if config.kind == "text":
        words = rng.integers(FIRST_WORD, config.buckets, shape)
        faults = {"flat": np.repeat(words[:, :1], shape[1], 1), "noise": words}
        return {name: np.insert(ids[:, 1:] * (samples[:, 1:] > 0), 0, LINE_START, 1) for name, ids in faults.items()}
    if config.kind == "image":
        levels = rng.uniform(0, 255, (_FAULT_COUNT, 1, 1, 1))
        noise = combine(rng.uniform(0, 255, shape), rng.normal(levels, 20, shape).clip(0, 255))
        return {"flat": combine(0, levels), "saturated": combine(255, 255 - rng.poisson(0.5, shape)), "noise": noise}
    if config.kind == "table":
        low, high = np.nan_to_num([np.fmin.reduce(inputs), np.fmax.reduce(inputs)])
        noise = combine(rng.uniform(low, high, shape), rng.normal((low + high) / 2, high - low, shape))
        return {"flat": combine(0, low), "saturated": combine(high, 9999), "noise": noise}
    mean, std, peak = samples.mean(-1, keepdims=True), samples.std(-1, keepdims=True), np.abs(inputs).max()
    phases = [2 * np.pi * frequency * np.arange(shape[-1]) for frequency in _HUM_CYCLES_PER_STEP]
    return {
        "flat": combine(0, mean),
        "saturated": combine(peak, (100 * samples).clip(-peak, peak)),
        "noise": combine(rng.normal(mean, std, shape), rng.uniform(-peak, peak, shape)),
        "hum": mean + std * combine(np.sin(phases[0]), np.sin(phases[1])),
    }


def measure_monitor(config: DataConfig, train: np.ndarray, test: np.ndarray, seed: int) -> dict[str, float]:
    """Return the flagged fraction of each kind of fault, and of the real inputs in `test` as "false_alarm_rate"."""
    monitor = restore_input_monitor(config, fit_input_monitor(config, len(train), train.__getitem__))
    assert monitor is not None
    input_sets = make_faults(config, train, np.random.default_rng(seed)) | {"false_alarm_rate": test}
    with torch.no_grad():
        return {
            name: float((monitor(torch.tensor(inputs.astype(config.input_dtype))) > ALARM_THRESHOLD).float().mean())
            for name, inputs in input_sets.items()
        }


def measure_monitor_cost(config: DataConfig, train: np.ndarray) -> dict[str, float]:
    """Return the monitor's CPU time for one frame, and that of the modality's first built-in model, in microseconds."""
    profile, frame = resolve_profile("generic"), train[:1].astype(config.input_dtype)
    model = build_built_in_model(list_models(config)[0], config).eval()
    graphs = {
        "monitor_us": b64decode(
            encode_input_monitor(config, fit_input_monitor(config, len(train), train.__getitem__), profile)
        ),
        "model_us": build_verified_graph(model, config, profile, {}, online=False).onnx_model.SerializeToString(),
    }
    runs = {name: partial(open_session(graph, 1).run, None, {INPUT_NAME: frame}) for name, graph in graphs.items()}
    return {name: 1e6 * measure_seconds(run, _TIMING_COUNT, time.process_time) for name, run in runs.items()}


def iter_classifier_sites(data: Path) -> Iterator[tuple[str, DataConfig, np.ndarray, np.ndarray]]:
    """Yield the suite name, the task's table, and the training and test inputs of each site."""
    heart_columns = (data / "heart_disease/cleveland.csv").read_text().partition("\n")[0].split(",")[:-1]
    suites: dict[str, tuple[str, dict[str, object]]] = {
        "bearings": ("cwru/*.npz", {"kind": "series", "shape": [1, 1024]}),
        "digits": ("digits/*.npz", {"kind": "image", "shape": [3, 28, 28]}),
        "photos": ("photos/pacs/*/", {"kind": "image", "shape": [3, 160, 160]}),
        "tiles": ("photos/magnetic_tile/*/", {"kind": "image", "shape": [1, 160, 160]}),
        "speech": ("audio/fsdd/*/", {"kind": "audio", "shape": [8000], "sample_rate": 8000}),
        "heart": ("heart_disease/*.csv", {"kind": "table", "features": heart_columns}),
        "sentiment": ("sentiment/*.csv", {"kind": "text"}),
    }
    for name, (pattern, table) in suites.items():
        for path in filter(lambda path: path.suffix != ".txt", sorted(data.glob(pattern))):
            directories = sorted(directory.name for directory in path.glob("train/*"))
            config = DataConfig.model_validate(table | {"classes": directories or list(map(str, range(10)))})
            splits = load_data(config, path)
            assert splits.test is not None
            yield name, config, _read_inputs(splits.train), _read_inputs(splits.test)


def _read_inputs(dataset: BatchDataset) -> np.ndarray:
    return dataset.get_batch(np.arange(len(dataset)))[0]
