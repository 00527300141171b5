"""The five-client digit classification task that several benchmarks use."""

from pathlib import Path

import numpy as np

from fedbn.task import Task, parse_task

DIGIT_SOURCES = ("mnist", "svhn", "usps", "mnist_m", "optdigits")
TRAIN_ROW_COUNTS = {"digits-scarce": 150, "digits": 743}
DataPaths = dict[str, Path]


def write_digit_datasets(data_directory: Path | None, train_row_count: int, output_directory: Path) -> DataPaths:
    """Write five clients' files with the first `train_row_count` training rows each, and return their paths.

    Without `data_directory`, the demo's datasets are written, and `train_row_count` is ignored.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    if data_directory is None:
        from fedbn_sim.demo.data import CLIENT_DESCRIPTIONS, write_client_datasets

        write_client_datasets(output_directory, seed=1)
        fifth_path = (output_directory / "outdoor.npz").rename(output_directory / "outdoor-2.npz")
        write_client_datasets(output_directory, seed=0)
        return {name: output_directory / f"{name}.npz" for name in (*CLIENT_DESCRIPTIONS, fifth_path.stem)}
    for name in DIGIT_SOURCES:
        arrays = dict(np.load(data_directory / "digits" / f"{name}.npz"))
        arrays |= {key: arrays[key][:train_row_count] for key in ("x_train", "y_train")}
        np.savez(output_directory / name, **arrays)
    return {name: output_directory / f"{name}.npz" for name in DIGIT_SOURCES}


def make_digits_task(model: str, round_count: int, min_clients: int = 5) -> Task:
    data = {"kind": "image", "shape": [3, 28, 28], "classes": list("0123456789")}
    rounds = {"count": round_count, "min_clients": min_clients}
    return parse_task({"data": data, "model": {"name": model}, "rounds": rounds})
