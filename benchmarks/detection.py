"""Object detection with the task that `init` drafts: average precision, frame time and memory.

    python -m benchmarks.detection accuracy DATA SUITE... [--methods fedbn,local] [--seeds N] [--validation]
    python -m benchmarks.detection resources DATA [--size PIXELS]

A SUITE is a directory in DATA/detection with one subdirectory for each site.
"""

import functools
import logging
import statistics
import time
from collections.abc import Callable, Hashable
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch

from benchmarks.directories import create_temporary_directory, data_argument
from benchmarks.measurement import describe_machine, measure_seconds, monitor_until_exit
from benchmarks.site_accuracy import format_cell
from coordinator.task_init.infer import draft_task
from coordinator.task_init.options import InitOptions
from edge_client.data.datasets import DatasetSplits, select_subset
from edge_client.data.load import load_data
from edge_client.state.stored_model import read_stored_model
from edge_client.training import trunk
from edge_client.training.trainer import Trainer
from export import Predictor, export_model
from export.conversion.tracing import trace_with_torchscript
from export.metadata import INPUT_NAME
from export.runtime.detections import DetectorOutput
from export.runtime.session import open_session
from fedbn.allocator import raise_mmap_threshold
from fedbn.model_factory import restore_model
from fedbn.task import Task, parse_task
from fedbn.task_types.object_detection.boxes import DEFAULT_MIN_SCORE
from fedbn_sim.compare.variants import parse_variants
from fedbn_sim.simulator import limit_to_one_thread, run_simulation
from firmware_profiles.detect import resolve_profile
from tests.support.brokers import Mosquitto
from tests.support.processes import Processes
from tests.support.tasks import write_task

METRIC_NAMES = ("ap50", "ap50_95")
TIMED_FRAME_COUNT = 60


class SharedFeatureCache:
    """Keeps a site's trunk outputs from one run to the next. They depend on neither the seed nor the method."""

    def __init__(self, site_directory: Path) -> None:
        self._arrays: dict[Hashable, np.ndarray] = {}

    def get_or_compute(self, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if key not in self._arrays:
            self._arrays[key] = compute().copy()
        return self._arrays[key]

    def clear(self) -> None:
        pass


def list_sites(data_directory: Path, suite_name: str) -> list[Path]:
    return sorted(path for path in (data_directory / "detection" / suite_name).iterdir() if path.is_dir())


def draft_default_task(site: Path) -> Task:
    inferred = draft_task(site, InitOptions()).inferred
    return parse_task({"data": inferred.table} | inferred.other_tables)


def hold_out_validation(splits: DatasetSplits) -> DatasetSplits:
    """Return `splits` with every fourth training image in place of the test images."""
    is_held_out = np.arange(len(splits.train)) % 4 == 1
    return DatasetSplits(*(select_subset(splits.train, np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out)))


def create_trainer(task: Task, data: DatasetSplits, *, client_id: str, model: None) -> Trainer:
    return limit_to_one_thread()(task, data, client_id=client_id, cache_directory=Path(client_id))


@click.group(help=__doc__)
def main() -> None:
    logging.disable(logging.WARNING)
    raise_mmap_threshold()


@main.command("accuracy")
@data_argument
@click.argument("suite_names", nargs=-1)
@click.option("--methods", default="fedbn,local", help="As for `fedbn-sim compare`.")
@click.option("--seeds", "seed_count", type=click.IntRange(1), default=3)
@click.option("--validation", "uses_validation", is_flag=True, help="Evaluate on held-out training images, for tuning.")
def measure_accuracy(
    data_directory: Path, suite_names: tuple[str, ...], methods: str, seed_count: int, uses_validation: bool
) -> None:
    """Print the mean over sites of each site's average precision on its own test images."""
    click.echo("| Suite | Input | Method | AP at 0.5 | AP at 0.5:0.95 |\n|---|---|---|---|---|")
    for suite_name in suite_names:
        sites = list_sites(data_directory, suite_name)
        task = draft_default_task(sites[0])
        data = {site.name: load_data(task.data, site) for site in sites}
        if uses_validation:
            data = {client_id: hold_out_validation(splits) for client_id, splits in data.items()}
        variants = parse_variants(methods, task)[: None if len(sites) > 1 else 1]
        scores = np.zeros((len(variants), len(METRIC_NAMES), seed_count))
        with mock.patch.object(trunk, "FeatureCache", functools.cache(SharedFeatureCache)):
            for seed, index in np.ndindex(seed_count, len(variants)):
                seeded_task = variants[index].task.with_overrides(seed=seed)
                metrics = run_simulation(seeded_task, data, trainer_factory=create_trainer).metrics.values()
                scores[index, :, seed] = [statistics.fmean(site[name] for site in metrics) for name in METRIC_NAMES]
                click.echo(f"{suite_name}, {variants[index].label}, seed {seed}: {scores[index, :, seed]}", err=True)
        size = "{2} x {1}".format(*task.data.shape)
        for variant, rows in zip(variants, scores, strict=True):
            click.echo(f"| {suite_name} | {size} | `{variant.label}` | {' | '.join(map(format_cell, rows))} |")


@main.command("resources")
@data_argument
@click.option("--size", type=int, default=320, help="The height and the width of the model's input.")
def measure_resources(data_directory: Path, size: int) -> None:
    """Train one site of grapes as a process, export it, and time its test images on one thread."""
    site = list_sites(data_directory, "grapes")[0]
    task = draft_default_task(site).with_overrides(data={"shape": [3, size, size]}, rounds={"min_clients": 1})
    click.echo(describe_machine())
    with create_temporary_directory() as directory, Mosquitto(directory) as broker, Processes(directory) as processes:
        coordinator = processes.serve(write_task(directory, task), "--broker", broker.url)
        options = ["--broker", broker.url, "--data", site, "--client-id", "a", "--allow-plain-updates"]
        usage = monitor_until_exit([coordinator, processes.start("edge-client", "join", *options)])[1]
        click.echo(f"Training: {usage.peak_mib:.0f} MiB at the peak, {usage.cpu_s:.0f} s of CPU time")
        stored_model = read_stored_model(processes.state_dir, "a")
        backbone = restore_model(task, None, stored_model.tensors, {}).get_submodule("backbone")
        opset = resolve_profile(None).opset
        graph = trace_with_torchscript(backbone, torch.zeros(1, *task.data.shape), opset, fold_constants=True)
        for precision in ("fp32", "int8"):
            path = export_model(
                "a", directory / f"{precision}.onnx", state_dir=processes.state_dir, precision=precision
            ).path
            report_export(Predictor(path, threads=1), graph.SerializeToString(), task, site)


def report_export(predictor: Predictor, backbone_graph: bytes, task: Task, site: Path) -> None:
    """Print the file's size, its test AP, and its time for a decoded frame beside that of the float32 backbone."""
    test_split, task_type = load_data(task.data, site).test, task.data.get_task_type()
    assert test_split is not None
    inputs, targets = test_split.get_batch(np.arange(len(test_split)))
    assert targets is not None
    ap50 = task_type.measure_agreement(task_type.get_predictions(inputs, predictor.logits(inputs)), targets)

    backbone_session = open_session(backbone_graph, 1)
    frames = [frame for _, frame in task.data.create_decoder().read_path(site / "test" / "images")]

    def detect_objects(frame: np.ndarray) -> None:
        output = DetectorOutput(predictor.logits(frame[None])[0], predictor.classes, frame.source, frame.shape)
        output.get_detections(DEFAULT_MIN_SCORE)

    def run_backbone(frame: np.ndarray) -> None:
        backbone_session.run(None, {INPUT_NAME: frame[None]})

    durations_s = np.array(
        [
            [
                measure_seconds(functools.partial(run, frames[index % len(frames)]), 2, time.process_time)
                for run in (detect_objects, run_backbone)
            ]
            for index in range(TIMED_FRAME_COUNT)
        ]
    )
    frame_ms, backbone_ms = 1000 * np.median(durations_s, axis=0)
    click.echo(
        f"{predictor.metadata.precision}: {predictor.path.stat().st_size / 1e6:.1f} MB, AP at 0.5 {ap50:.1f}, "
        f"{frame_ms:.1f} ms a frame, {np.median(np.divide(*durations_s.T)):.2f} x the backbone's {backbone_ms:.1f} ms"
    )


if __name__ == "__main__":
    main()
