"""The trained client models and the input shifts that the deployment benchmarks share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

from benchmarks.digits import DIGIT_SOURCES, TRAIN_ROW_COUNTS
from benchmarks.directories import create_temporary_directory
from edge_client.data.datasets import ArrayDataset, BatchDataset, DatasetSplits
from export.conversion.pipeline import export_module
from export.metadata import Provenance
from fedbn.model_factory import assemble_model, convert_for_inference
from fedbn.models.introspection import load_tensors
from fedbn.task import Task, parse_task
from fedbn_sim.simulator import run_simulation
from firmware_profiles.detect import resolve_profile

InputShift = Callable[[np.ndarray], np.ndarray]

keep_option = click.option(
    "--keep", "cache_directory", type=Path, help="Cache the trained models in this directory, and reuse them."
)


def _quantize_pixels(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255).round().astype(np.float32)


def _make_noise_shift(std: float) -> InputShift:
    return lambda inputs: _quantize_pixels(inputs + np.random.default_rng(0).normal(0, std, inputs.shape))


def _make_gain_shift(factor: float) -> InputShift:
    return lambda inputs: inputs * factor


CAMERA_SHIFTS: dict[str, InputShift] = {
    "dimmed to 25 %": lambda inputs: _quantize_pixels(0.25 * inputs),
    "65 % fog": lambda inputs: _quantize_pixels(0.35 * inputs + 0.65 * 200),
    "noise of 40": _make_noise_shift(40),
    "noise of 80": _make_noise_shift(80),
}
SENSOR_SHIFTS = {f"gain {factor}": _make_gain_shift(factor) for factor in (0.25, 0.5, 2, 4)}


@dataclass(frozen=True)
class DeploymentSuite:
    """A dataset, a model, and the input shifts to test. With `image_size`, images are resized to that size."""

    subdirectory: str
    sources: tuple[str, ...]
    model: str
    train_row_count: int
    round_count: int
    shifts: dict[str, InputShift]
    image_size: int | None = None


_BEARING_SOURCES = ("base_0hp", "base_2hp", "drive_end_0hp", "drive_end_3hp", "fan_end_1hp", "fan_end_2hp")
DIGITS_SUITE = DeploymentSuite("digits", DIGIT_SOURCES, "cnn-small", TRAIN_ROW_COUNTS["digits"], 30, CAMERA_SHIFTS)
BEARINGS_SUITE = DeploymentSuite("cwru", _BEARING_SOURCES, "cnn-1d", 90, 30, SENSOR_SHIFTS)
FEDBN_DIGITS_SUITE = DeploymentSuite("digits", ("mnist_m",), "fedbn-digits", 2000, 4, CAMERA_SHIFTS)
RESNET_SUITE = DeploymentSuite("digits", ("mnist_m",), "resnet18", 2000, 4, CAMERA_SHIFTS, image_size=64)


@dataclass(frozen=True)
class TrainedClient:
    """A client whose trained weights are in `directory`. `inputs` and `labels` are its evaluation stream."""

    client_id: str
    task: Task
    directory: Path
    train_dataset: BatchDataset
    inputs: np.ndarray
    labels: np.ndarray

    @property
    def weights_path(self) -> Path:
        return self.directory / f"{self.client_id}.npz"

    def load_model(self) -> torch.nn.Module:
        model = assemble_model(self.task)
        load_tensors(model, dict(np.load(self.weights_path)))
        return convert_for_inference(self.task, model)

    def export_onnx(self, **options: Any) -> Path:
        path = self.directory / f"{'-'.join([self.client_id, *options.values()])}.onnx"
        provenance = Provenance(self.client_id, self.task.name, "", self.task.rounds.count)
        model, profile = self.load_model(), resolve_profile(None)
        return export_module(
            model, self.task.data, path, provenance, profile, dataset=self.train_dataset, **options
        ).path


@contextmanager
def open_work_directory(cache_directory: Path | None) -> Iterator[Path]:
    with create_temporary_directory() as temporary_directory:
        yield cache_directory or temporary_directory


def train_clients(
    suite: DeploymentSuite, data_directory: Path, work_directory: Path, *, stream_unused_train_rows: bool = False
) -> list[TrainedClient]:
    """Train `suite` with FedBN, unless `work_directory` has its weights, and return the clients with a stream.

    The stream is a client's test split or, with `stream_unused_train_rows`, the rows after `suite.train_row_count`.
    """
    classes = (data_directory / suite.subdirectory / "classes.txt").read_text().split()
    directory, split_index, clients = work_directory / suite.model, suite.train_row_count, []
    directory.mkdir(parents=True, exist_ok=True)
    for source in suite.sources:
        arrays = dict(np.load(data_directory / suite.subdirectory / f"{source}.npz"))
        inputs, labels = _convert_inputs(arrays["x_train"], suite.image_size), arrays["y_train"]
        if stream_unused_train_rows:
            stream = inputs[split_index:], labels[split_index:]
        else:
            stream = _convert_inputs(arrays["x_test"], suite.image_size), arrays["y_test"]
        data_table = {"kind": "image" if inputs.ndim == 4 else "series", "shape": inputs.shape[1:], "classes": classes}
        task = parse_task({"data": data_table, "model": {"name": suite.model}, "rounds": {"count": suite.round_count}})
        train_dataset = ArrayDataset(inputs[:split_index], labels[:split_index])
        clients.append(TrainedClient(source, task, directory, train_dataset, *stream))
    if not all(client.weights_path.exists() for client in clients):
        result = run_simulation(task, {client.client_id: DatasetSplits(client.train_dataset) for client in clients})
        for client in clients:
            np.savez(client.weights_path, allow_pickle=False, **result.trainers[client.client_id].get_tensors())
    return [client for client in clients if len(client.labels)]


def _convert_inputs(array: np.ndarray, image_size: int | None) -> np.ndarray:
    """Return `array` as float32, with NHWC images transposed to NCHW and resized to `image_size`."""
    inputs = np.ascontiguousarray(array.transpose(0, 3, 1, 2) if array.ndim == 4 else array, np.float32)
    if image_size is None:
        return inputs
    return torch.nn.functional.interpolate(torch.from_numpy(inputs), image_size, mode="bilinear").numpy()
