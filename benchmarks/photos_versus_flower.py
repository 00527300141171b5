"""A device's cost on photos, beside Flower fine-tuning the same pretrained backbone.

    python -m benchmarks.photos_versus_flower DATA --flower VENV [--suite NAME]

Flower runs FedAvg on every layer, for 12 rounds of one epoch of SGD with random flips. Both sides read the same arrays
and run as processes with one thread each. CPU time includes start-up and the final evaluation.
"""

import statistics
from pathlib import Path

import click
import numpy as np

from benchmarks.directories import create_temporary_directory, data_argument
from benchmarks.flower.runner import FlowerRunner
from benchmarks.measurement import RunMeasurement, describe_machine
from benchmarks.photos import PHOTO_SUITES
from benchmarks.process_run import measure_process_run
from fedbn_sim.compare.clients import ClientSplits

FLOWER_OVERRIDES = {
    "model": {"trainable": "all"},
    "method": {"name": "fedavg"},
    "train": {"optimizer": "sgd", "lr": 0.02, "norm_lr_scale": 1, "head_lr_scale": 1, "augment": ["flip"]},
    "rounds": {"count": 12},
}


def write_arrays(path: Path, client: ClientSplits) -> Path:
    arrays: dict[str, np.ndarray] = {}
    for split, dataset in (("train", client.train), ("test", client.test)):
        inputs, targets = dataset.get_batch(np.arange(len(dataset)))
        arrays |= {f"x_{split}": inputs.transpose(0, 2, 3, 1), f"y_{split}": np.asarray(targets)}
    np.savez(path, allow_pickle=False, **arrays)
    return path


def summarize_run(run: RunMeasurement) -> dict[str, float]:
    return {
        "CPU time per device, s": statistics.fmean(usage.cpu_s for usage in run.client_usages),
        "Traffic per device, MB": run.bytes_per_client / 1e6,
        "Peak memory per device, MiB": run.mean_client_peak_mib,
        "Test error, %": 100 - statistics.fmean(run.accuracies.values()),
    }


@click.command(help=__doc__)
@data_argument
@click.option("--flower", "flower_venv", required=True, type=Path, help="A virtual environment with flwr and torch.")
@click.option("--suite", "suite_name", type=click.Choice(list(PHOTO_SUITES)), default="photos/pacs")
def main(data_directory: Path, flower_venv: Path, suite_name: str) -> None:
    suite = PHOTO_SUITES[suite_name]
    task = suite.build_task(data_directory)
    clients = suite.load_clients(data_directory, task)
    task = task.with_overrides(rounds={"min_clients": len(clients)})
    with create_temporary_directory() as directory:
        paths = {name: write_arrays(directory / f"{name}.npz", client) for name, client in clients.items()}
        fedbn = measure_process_run(task, paths, directory / "fedbn", link_bytes_per_s=0)
        flower_task = task.with_overrides(**FLOWER_OVERRIDES)
        flower = FlowerRunner(flower_venv).measure_grpc_run(
            flower_task, paths, directory / "flower", link_bytes_per_s=0
        )
    click.echo(f"{describe_machine():56} {'fedbn':>8} {'Flower':>8} {'ratio':>7}")
    for (description, value), flower_value in zip(
        summarize_run(fedbn).items(), summarize_run(flower).values(), strict=True
    ):
        click.echo(f"{description:56} {value:8,.1f} {flower_value:8,.1f} {flower_value / value:6.2f}x")


if __name__ == "__main__":
    main()
