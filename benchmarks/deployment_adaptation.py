"""Online BatchNorm on shifted and unshifted streams at batch size 1: python -m benchmarks.deployment_adaptation DATA

docs/performance.md describes the DATA directory.
"""

import statistics
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.deployment_models import (
    BEARINGS_SUITE,
    DIGITS_SUITE,
    DeploymentSuite,
    TrainedClient,
    keep_option,
    open_work_directory,
    train_clients,
)
from benchmarks.directories import data_argument
from export import Predictor
from fedbn.models.introspection import find_batch_norms

RUN_LENGTH = 50
SHUFFLE_COUNT = 4  # in addition to the file order, because the adapted statistics depend on the first frames
OnnxPaths = dict[str, tuple[Path, Path]]
"""The frozen and the online export, by client id."""


def measure_stream_accuracy(onnx_path: Path, inputs: np.ndarray, labels: np.ndarray) -> float:
    """Return the accuracy in percent of a new predictor, including the frames before it detects a shift."""
    predictor = Predictor(onnx_path)
    is_correct = [predictor.logits(frame[None]).argmax() == label for frame, label in zip(inputs, labels, strict=True)]
    return float(100 * np.mean(is_correct))


def measure_recomputed_accuracy(client: TrainedClient, inputs: np.ndarray) -> float:
    """Return the PyTorch accuracy in percent with all BatchNorm statistics computed from `inputs` as one batch."""
    model = client.load_model()
    for layer in find_batch_norms(model).values():
        layer.train()
    with torch.no_grad():
        return float(100 * np.mean(model(torch.from_numpy(inputs)).argmax(1).numpy() == client.labels))


def make_stream_orders(labels: np.ndarray) -> dict[str, list[np.ndarray]]:
    """Return named lists of index orders, with increasing correlation between consecutive `labels`."""
    rng = np.random.default_rng(0)
    class_indices = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    # `np.resize` repeats the indices of a small class to fill its runs.
    runs = [
        run for indices in class_indices for run in np.resize(indices, (max(2, len(indices) // RUN_LENGTH), RUN_LENGTH))
    ]
    return {
        "shuffled": [rng.permutation(len(labels))],
        f"runs of {RUN_LENGTH}": [np.concatenate(rng.permutation(runs))],
        "sorted by class": [np.concatenate(class_indices)],
        "one class only": [np.resize(indices, 10 * RUN_LENGTH) for indices in class_indices],
    }


def report_shifted_streams(suite: DeploymentSuite, clients: list[TrainedClient], onnx_paths: OnnxPaths) -> None:
    print(f"\n{suite.subdirectory}, {suite.model}: accuracy in %\n{'':32} frozen online recomputed  gap recovered")
    for shift_name, apply_shift in suite.shifts.items():
        rows: dict[str, list[float]] = {}
        for client in clients:
            inputs, labels = apply_shift(client.inputs), client.labels
            frozen_path, online_path = onnx_paths[client.client_id]
            orders = [np.arange(len(inputs))]
            orders += [np.random.default_rng(seed).permutation(len(inputs)) for seed in range(SHUFFLE_COUNT)]
            rows[client.client_id] = [
                measure_stream_accuracy(frozen_path, inputs, labels),
                statistics.fmean(
                    [measure_stream_accuracy(online_path, inputs[order], labels[order]) for order in orders]
                ),
                measure_recomputed_accuracy(client, inputs),
            ]
        rows["MEAN"] = np.mean(list(rows.values()), axis=0).tolist()
        for source, (frozen, online, recomputed) in rows.items():
            gap = recomputed - frozen
            recovery = f"{100 * (online - frozen) / gap:3.0f} %" if gap >= 1 else "gap under 1 point"
            print(f"{shift_name:16} {source:15} {frozen:6.1f} {online:6.1f} {recomputed:10.1f}  {recovery}", flush=True)


def report_unshifted_streams(clients: list[TrainedClient], onnx_paths: OnnxPaths) -> None:
    print("unshifted streams: online minus frozen accuracy, in points, on the worst stream of any source")
    accuracy_deltas: dict[str, list[float]] = {}
    for client in clients:
        for order_name, orders in make_stream_orders(client.labels).items():
            for order in orders:
                inputs, labels = client.inputs[order], client.labels[order]
                frozen, online = (
                    measure_stream_accuracy(path, inputs, labels) for path in onnx_paths[client.client_id]
                )
                accuracy_deltas.setdefault(order_name, []).append(online - frozen)
    for order_name, deltas in accuracy_deltas.items():
        print(f"{order_name:32} {min(deltas):+6.1f} (of {len(deltas)} streams)")


@click.command(help=__doc__)
@data_argument
@keep_option
@click.option("--tuning", is_flag=True, help="Stream the unused training rows instead of the test rows.")
def main(data_directory: Path, cache_directory: Path | None, tuning: bool) -> None:
    with open_work_directory(cache_directory) as work_directory:
        for suite in (DIGITS_SUITE, BEARINGS_SUITE):
            clients = train_clients(suite, data_directory, work_directory, stream_unused_train_rows=tuning)
            onnx_paths = {
                client.client_id: (client.export_onnx(bn="frozen"), client.export_onnx(bn="online"))
                for client in clients
            }
            report_shifted_streams(suite, clients, onnx_paths)
            report_unshifted_streams(clients, onnx_paths)


if __name__ == "__main__":
    main()
