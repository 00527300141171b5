"""Runs `fedbn-coordinator init` in-process, and writes samples for it."""

import csv
import random

import numpy as np
from click.testing import CliRunner
from PIL import Image

from coordinator.cli.init import init_command
from edge_client.data.load import load_data
from fedbn.task import load_task


def run_init(data_path, *options):
    """Return the drafted task, and the printed output followed by the task file. A device must load the sample."""
    result, task_file = _invoke_init(data_path, options)
    assert result.exit_code == 0, (result.output, result.exception)
    task, task_text = load_task(task_file), task_file.read_text()
    task_file.unlink()
    assert load_data(task.data, data_path).train.is_labeled
    return task, result.output.replace(str(data_path), "").replace(str(task_file), "") + task_text


def get_init_error(data_path, *options):
    result, task_file = _invoke_init(data_path, options)
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit), (result.output, result.exception)
    assert not task_file.exists()
    return result.output


def write_columns(path, columns, delimiter=","):
    """Write `columns`, which maps each name to its cells, as a CSV file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def make_measurements(row_count, low=0, high=100, seed=0):
    return np.random.default_rng(seed).uniform(low, high, row_count).round(2).tolist()


def choose_cells(values, row_count, seed=0):
    return random.Random(seed).choices(values, k=row_count)


def write_images(root, directories, size=(8, 8), suffix="png"):
    """Write two images of noise into each of `directories`, below `root`."""
    rng = np.random.default_rng(0)
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        for index in range(2):
            pixels = rng.integers(0, 256, (size[1], size[0], 3), np.uint8)
            Image.fromarray(pixels).save(root / directory / f"{index}.{suffix}")
    return root


def _invoke_init(data_path, options):
    task_file = data_path.parent / "task.toml"
    return CliRunner().invoke(init_command, ["--data", str(data_path), "-o", str(task_file), *options]), task_file
