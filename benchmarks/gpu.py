"""Milliseconds per training step on a CUDA GPU in each precision, and on one CPU thread: python -m benchmarks.gpu"""

from collections.abc import Iterator
from functools import partial

import click
import numpy as np
import torch

from benchmarks.measurement import measure_seconds
from edge_client.data.datasets import ArrayDataset, DatasetSplits
from fedbn.task import parse_task
from tests.support.trainers import make_trainer_factory

CONFIGURATIONS = (("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "bf16"), ("cuda", "fp16"))
STEP_COUNT = 10


def measure_step_times() -> Iterator[list[str]]:
    """Yield one table row for each model, with a cell for each of `CONFIGURATIONS`."""
    for model, image_size, batch_size in (("cnn-small", 28, 16), ("fedbn-digits", 28, 16), ("resnet18", 224, 64)):
        data_table = {"kind": "image", "shape": [3, image_size, image_size], "classes": list("0123456789")}
        train_table = {"batch_size": batch_size, "min_steps": STEP_COUNT}
        task = parse_task({"data": data_table, "model": {"name": model}, "train": train_table})
        pixels = np.random.default_rng(0).integers(0, 256, (batch_size, 3, image_size, image_size), np.uint8)
        splits, cells = DatasetSplits(ArrayDataset(pixels, np.arange(batch_size) % 10)), []
        for device, precision in CONFIGURATIONS:
            trainer = make_trainer_factory(device, precision)(task, splits, client_id="device")
            shared_tensors = {name: tensor.copy() for name, tensor in trainer.get_tensors().items()}
            round_s = measure_seconds(partial(trainer.train_round, 1, shared_tensors), 5 if device == "cuda" else 1)
            cells.append(f"{1000 * round_s / STEP_COUNT:.1f}")
        yield [f"`{model}`, batch of {batch_size} at {image_size} x {image_size}, ms per step", *cells]


@click.command(help=__doc__)
def main() -> None:
    if not torch.cuda.is_available():
        raise click.ClickException(f"CUDA is not available in torch {torch.__version__}")
    column_headings = " | ".join(map(" ".join, CONFIGURATIONS))
    click.echo(f"| {torch.cuda.get_device_name()}, torch {torch.__version__} | {column_headings} |")
    for row in measure_step_times():
        click.echo(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
