"""Data loading on synthetic data: one epoch against a plain DataLoader loop, and scaling to ten times the data.

    python -m benchmarks.data_scale [epoch] [tenfold]

Times are CPU seconds on one thread.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from benchmarks.directories import create_temporary_directory
from benchmarks.measurement import measure_seconds, read_peak_mib
from benchmarks.synthetic_data import CLASSES, FEATURES, write_images, write_table, write_windows

REPEAT_COUNT = 5
EpochFunction = Callable[[], object]
measure_cpu_seconds = partial(measure_seconds, clock=time.process_time)


def prepare_client_epoch(
    data_table: dict[str, Any], model: str, data_path: Path, **train_overrides: Any
) -> tuple[float, EpochFunction]:
    """Load `data_path`. Return the CPU seconds of decoding, and a function that trains one epoch as a client does."""
    from edge_client.data.load import load_data
    from edge_client.training.trainer import Trainer
    from fedbn.task import parse_task

    data_table = {**data_table, "classes": CLASSES, "test_fraction": 0}
    train_table = {"epochs": 1, "min_steps": 1, "batch_size": 32, "precision": "fp32", **train_overrides}
    task = parse_task({"data": data_table, "model": {"name": model}, "train": train_table})
    start_time = time.process_time()
    splits = load_data(task.data, data_path, data_path.parent / "cache")
    decoding_s = time.process_time() - start_time
    trainer = Trainer(task, splits, client_id="device")
    shared_tensors = {name: tensor.copy() for name, tensor in trainer.get_tensors().items()}
    return decoding_s, lambda: trainer.train_round(1, shared_tensors, budget_s=1e9, on_step=lambda *_: True)


def prepare_baseline_epoch(directory: Path, image_size: int) -> EpochFunction:
    """Return the training loop of the PyTorch tutorials, with the same model and no augmentation."""
    import torch

    from fedbn.config.data import DataConfig
    from fedbn.models.architectures.convnets import build_cnn_small

    class ImageDataset(torch.utils.data.Dataset):
        paths = sorted(directory.glob("*/*"))

        def __len__(self) -> int:
            return len(self.paths)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            image = Image.open(self.paths[index]).convert("RGB")
            image = image.resize((image_size, image_size), Image.Resampling.BILINEAR)
            pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
            return pixels, CLASSES.index(self.paths[index].parent.name)

    data_table = {"kind": "image", "shape": [3, image_size, image_size], "classes": CLASSES}
    model = build_cnn_small(DataConfig.model_validate(data_table))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    loader = torch.utils.data.DataLoader(ImageDataset(), batch_size=32, shuffle=True)

    def train_epoch() -> None:
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    return train_epoch


def compare_epoch_times(work_directory: Path) -> None:
    import torch

    for sample_count, file_size, suffix, input_size in ((512, (640, 480), "jpg", 64), (1024, (28, 28), "png", 28)):
        directory = write_images(work_directory / suffix, sample_count, file_size, suffix)
        data_table = {"kind": "image", "shape": [3, input_size, input_size]}
        prepare_epoch = partial(prepare_client_epoch, data_table, "cnn-small", directory)
        decoding_s, client_epoch = prepare_epoch(augment=[])
        epochs = {
            "baseline": prepare_baseline_epoch(directory, input_size),
            "client": client_epoch,
            "augmented": prepare_epoch()[1],
        }
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            epochs["mixed"] = prepare_epoch(augment=[], precision="mixed")[1]
        _warmup, *timings = (
            {name: measure_cpu_seconds(epoch) for name, epoch in epochs.items()} for _ in range(1 + REPEAT_COUNT)
        )
        medians_s = {name: statistics.median(timing[name] for timing in timings) for name in epochs}
        cells = (
            f"{name} {median_s:.2f} s ({medians_s['baseline'] / median_s:.1f} x)"
            for name, median_s in medians_s.items()
        )
        print(
            f"one epoch of {sample_count} {suffix} files of {file_size[0]} x {file_size[1]}, at {input_size} x "
            f"{input_size}: {', '.join(cells)}; one-time decoding {decoding_s:.2f} s",
            flush=True,
        )


def measure_scaling(work_directory: Path) -> None:
    """Run `measure_case` on each dataset at two sizes, each in a subprocess so that its peak memory is separate."""
    write_jpegs = partial(write_images, size=(64, 64), suffix="jpg")
    cases: list[tuple[str, int, dict[str, Any], str, Callable[[Path, int], Path]]] = [
        ("images", 2000, {"kind": "image", "shape": [3, 64, 64]}, "cnn-small", write_jpegs),
        ("windows.npz", 5000, {"kind": "series", "shape": [1, 1024]}, "cnn-1d", write_windows),
        ("table.csv", 20_000, {"kind": "table", "features": FEATURES}, "mlp", write_table),
    ]
    for name, base_sample_count, data_table, model, write_dataset in cases:
        for sample_count in (base_sample_count, 10 * base_sample_count):
            with tempfile.TemporaryDirectory(dir=work_directory) as directory:
                case_json = json.dumps([data_table, model, str(write_dataset(Path(directory, name), sample_count))])
                print(f"{name}, {sample_count:,} samples: ", end="", flush=True)
                subprocess.run([sys.executable, "-m", "benchmarks.data_scale", "--measure", case_json], check=True)


def measure_case(data_table: dict[str, Any], model: str, data_path: str) -> None:
    decoding_s, train_epoch = prepare_client_epoch(data_table, model, Path(data_path))
    epoch_s = measure_cpu_seconds(train_epoch)
    print(f"decoding {decoding_s:.2f} s, one epoch {epoch_s:.2f} s, peak {read_peak_mib(os.getpid()):.0f} MiB")


BENCHMARKS = {"epoch": compare_epoch_times, "tenfold": measure_scaling}


@click.command(help=__doc__)
@click.argument("benchmark_names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--measure", "case_json", hidden=True)
def main(benchmark_names: tuple[str, ...], case_json: str | None) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # takes effect because torch is imported only inside the functions above
    if case_json:
        measure_case(*json.loads(case_json))
        return
    with create_temporary_directory() as work_directory:
        for name in benchmark_names or BENCHMARKS:
            BENCHMARKS[name](work_directory)


if __name__ == "__main__":
    main()
