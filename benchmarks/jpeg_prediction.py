"""fedbn-predict on 1080p JPEG files, beside a plain loop: python -m benchmarks.jpeg_prediction DATA

The model is the one that `init` drafts, trained on frames that are made from one site's photos. Both programs run as
processes on the frames of that site's test photos, so start-up is included. Run it on an idle machine.
"""

import itertools
import os
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageFilter

from benchmarks.directories import create_temporary_directory, data_argument
from benchmarks.measurement import describe_machine
from edge_client.data.load import load_data
from export import export_model
from fedbn.models.pretrained_draft import draft_pretrained_tables
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation
from tests.support.processes import BIN_DIRECTORY

WIDTH, HEIGHT = 1920, 1080
SITE = "photos/office/webcam"
TRAIN_COUNT_PER_CLASS = 5

BASELINE_PROGRAM = """
import os, sys
from pathlib import Path
import numpy as np, onnxruntime
from PIL import Image

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
session = onnxruntime.InferenceSession(sys.argv[1], options)
height, width = session.get_inputs()[0].shape[2:]
for path in sorted(Path(sys.argv[2]).iterdir()):
    pixels = np.asarray(Image.open(path).resize((width, height), Image.Resampling.BILINEAR), np.float32)
    logits = session.run(None, {"input": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])})[0]
    print(path, sys.argv[3 + logits.argmax()], sep="\\t")
"""


def write_frame(photo_path: Path, frame_path: Path) -> None:
    """Enlarge a photo to 1080p. Its high frequencies are tiled over the result, which would otherwise have none."""
    with Image.open(photo_path) as file:
        photo = file.convert("RGB")
    detail = np.asarray(photo, np.int16) - np.asarray(photo.filter(ImageFilter.GaussianBlur(2)))
    tiled_detail = np.tile(detail, (HEIGHT // photo.height + 1, WIDTH // photo.width + 1, 1))[:HEIGHT, :WIDTH]
    pixels = np.asarray(photo.resize((WIDTH, HEIGHT))) + tiled_detail
    frame_path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(frame_path, quality=85)


def write_model(site_directory: Path, directory: Path) -> list[str]:
    """Train on frames of the site's training photos, export `directory`/a.onnx, and return the class names."""
    class_directories = sorted((site_directory / "train").iterdir())
    for class_directory in class_directories:
        for path in sorted(class_directory.iterdir())[:TRAIN_COUNT_PER_CLASS]:
            write_frame(path, directory / "data" / "train" / class_directory.name / path.name)
    classes, tables = [path.name for path in class_directories], draft_pretrained_tables(HEIGHT, WIDTH, 3)
    assert tables is not None
    tables["data"] |= {"kind": "image", "classes": classes}
    task = parse_task(tables)
    run_simulation(task, {"a": load_data(task.data, directory / "data")}, state_dir=directory)
    export_model("a", directory / "a.onnx", state_dir=directory)
    return classes


def write_inputs(site_directory: Path, directory: Path, file_count: int) -> list[Path]:
    """Write `file_count` files, repeating the frames of the site's test photos. Return the distinct ones."""
    photo_paths = sorted(site_directory.glob("test/*/*.jpg"))[:file_count]
    paths = [directory / f"{index:06}.jpg" for index in range(file_count)]
    for photo_path, path in zip(photo_paths, paths, strict=False):
        write_frame(photo_path, path)
    distinct_paths = paths[: len(photo_paths)]
    for path, target in zip(paths[len(photo_paths) :], itertools.cycle(distinct_paths)):
        path.hardlink_to(target)
    return distinct_paths


def run_program(command: list, environment: dict[str, str]) -> tuple[float, float, list[str]]:
    """Return the wall-clock seconds, the CPU seconds and the printed labels of `command`."""
    start_time, start_cpu_s = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s
    return time.perf_counter() - start_time, cpu_s, [line.split("\t")[1] for line in output.splitlines()]


def report_programs(directory: Path, classes: list[str], distinct_count: int, repeat_count: int, threads: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {} if threads == "default" else {"OMP_NUM_THREADS": threads}
    arguments = [directory / "a.onnx", directory / "frames"]
    commands = [
        [sys.executable, "-c", BASELINE_PROGRAM, *arguments, *classes],
        [BIN_DIRECTORY / "fedbn-predict", *arguments, "--state-dir", directory],
    ]
    runs = [[run_program(command, environment) for command in commands] for _ in range(repeat_count)]
    cells = []
    for index, clock in enumerate(("wall clock", "CPU")):
        plain_s, our_s = (statistics.median(run[index] for run in column) for column in zip(*runs, strict=True))
        cells.append(f"{clock} {plain_s:.2f} s plain, {our_s:.2f} s fedbn-predict ({plain_s / our_s:.2f} x)")
    plain_labels, our_labels = (labels[:distinct_count] for _, _, labels in runs[0])
    equal_count = sum(plain == ours for plain, ours in zip(plain_labels, our_labels, strict=True))
    click.echo(f"threads {threads}: {'; '.join(cells)}; {equal_count} of {distinct_count} labels equal")


@click.command(help=__doc__)
@data_argument
@click.option("--files", "file_count", default=500, show_default=True)
@click.option("--repeat", "repeat_count", default=3, show_default=True, help="Report the median of this many runs.")
def main(data_directory: Path, file_count: int, repeat_count: int) -> None:
    with create_temporary_directory() as directory:
        classes = write_model(data_directory / SITE, directory)
        distinct_paths = write_inputs(data_directory / SITE, directory / "frames", file_count)
        mean_kb = statistics.fmean(path.stat().st_size for path in distinct_paths) / 1000
        click.echo(f"{describe_machine()}; {file_count} files of {mean_kb:.0f} kB on average")
        for threads in ("1", "default"):
            report_programs(directory, classes, len(distinct_paths), repeat_count, threads)


if __name__ == "__main__":
    main()
