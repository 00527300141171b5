"""Latency and memory of exported models at batch size 1 on one thread: python -m benchmarks.deployment_speed DATA

docs/performance.md describes the DATA directory. The compared models run interleaved, and are measured in CPU time.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

from benchmarks.deployment_models import (
    BEARINGS_SUITE,
    CAMERA_SHIFTS,
    DIGITS_SUITE,
    FEDBN_DIGITS_SUITE,
    RESNET_SUITE,
    DeploymentSuite,
    TrainedClient,
    keep_option,
    open_work_directory,
    train_clients,
)
from benchmarks.directories import data_argument
from benchmarks.measurement import read_peak_mib
from export import Predictor
from export.runtime.session import open_session

BLOCK_FRAME_COUNT = 50
STREAM_FRAME_COUNT = 2000
InferenceFunction = Callable[[np.ndarray], np.ndarray]


def time_interleaved(functions: list[InferenceFunction], inputs: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Run `functions` on each block of `inputs`, in rotating order.

    Returns the CPU seconds with shape [functions, blocks], and each function's predicted classes.
    """
    blocks = np.split(inputs, range(BLOCK_FRAME_COUNT, len(inputs), BLOCK_FRAME_COUNT))
    durations_s = np.zeros((len(functions), len(blocks)))
    outputs: list[list[np.ndarray]] = [[] for _ in functions]
    for block_index, frames in enumerate(blocks):
        for function_index in np.roll(range(len(functions)), block_index):
            start_time = time.process_time()
            outputs[function_index] += [functions[function_index](frame[None]) for frame in frames]
            durations_s[function_index, block_index] = time.process_time() - start_time
    return durations_s, [np.concatenate(logits).argmax(1) for logits in outputs]


def make_session_function(onnx_path: Path) -> InferenceFunction:
    """Return a function that calls onnxruntime directly, without `Predictor`."""
    session = open_session(onnx_path, thread_count=1)
    input_name = session.get_inputs()[0].name
    return lambda frame: session.run(None, {input_name: frame})[0]


def report_speedup(client: TrainedClient) -> None:
    """Print the latency and accuracy of the fp32 and int8 exports, and of a default `torch.onnx.export` as baseline."""
    baseline_path = client.directory / "baseline.onnx"
    torch.onnx.export(client.load_model(), (torch.from_numpy(client.inputs[:1]),), baseline_path, verbose=False)
    paths = {"torch": baseline_path} | {name: client.export_onnx(precision=name) for name in ("fp32", "int8")}
    durations_s, predictions = time_interleaved([make_session_function(path) for path in paths.values()], client.inputs)
    for name, block_durations_s, predicted_labels in zip(paths, durations_s, predictions, strict=True):
        latency_ms = 1000 * np.median(block_durations_s) / BLOCK_FRAME_COUNT
        speedup = np.median(durations_s[0] / block_durations_s)
        accuracy = 100 * np.mean(predicted_labels == client.labels)
        print(
            f"  {name:6} {latency_ms:7.3f} ms {speedup:5.2f} x speedup over torch.onnx.export "
            f"{accuracy:6.2f} % accuracy on {len(predicted_labels)} frames"
        )


def report_online_overhead(suite: DeploymentSuite, client: TrainedClient) -> None:
    """Print the online model's cost relative to the frozen one, including all adaptation and excluding decoding."""
    paths = client.export_onnx(bn="frozen"), client.export_onnx(bn="online")
    unshifted = np.resize(client.inputs, (STREAM_FRAME_COUNT, *client.inputs.shape[1:]))
    shift_name, apply_shift = next(iter(suite.shifts.items()))
    for name, inputs in (("unshifted", unshifted), (shift_name, apply_shift(unshifted))):
        frozen_s, online_s = time_interleaved([Predictor(path, threads=1).logits for path in paths], inputs)[0].sum(1)
        latency_ms = 1000 * online_s / len(inputs)
        print(f"  online {latency_ms:7.3f} ms {online_s / frozen_s:5.2f} x frozen's cost, {name}", flush=True)


def measure_predict_peak_mib(executable: Path, onnx_path: Path, image_directory: Path) -> float:
    # The "-" input blocks on stdin after the last image, so the process is still alive when its peak is read.
    command: list[str | Path] = [executable, onnx_path, image_directory, "-", "--reset"]
    command += ["--state-dir", image_directory.parent]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        for _ in image_directory.iterdir():
            assert process.stdout.readline()
        return read_peak_mib(process.pid)


def report_predict_memory(executable: Path, client: TrainedClient) -> None:
    image_directory = client.directory / "fog"
    image_directory.mkdir(exist_ok=True)
    for index, frame in enumerate(CAMERA_SHIFTS["65 % fog"](client.inputs)):
        Image.fromarray(frame.transpose(1, 2, 0).astype(np.uint8)).save(image_directory / f"{index:04}.png")
    for bn_mode in ("frozen", "online"):
        peak_mib = measure_predict_peak_mib(executable, client.export_onnx(bn=bn_mode), image_directory)
        print(f"  {bn_mode:6} {peak_mib:7.1f} MiB peak memory of fedbn-predict")


@click.command(help=__doc__)
@data_argument
@keep_option
@click.option("--runner", type=Path, help="A fedbn-predict installed without torch.  [default: this environment's]")
@click.option("--model", "model_names", multiple=True, help="Only this model.")
def main(data_directory: Path, cache_directory: Path | None, runner: Path | None, model_names: tuple[str, ...]) -> None:
    with open_work_directory(cache_directory) as work_directory:
        for suite in (DIGITS_SUITE, BEARINGS_SUITE, FEDBN_DIGITS_SUITE, RESNET_SUITE):
            if model_names and suite.model not in model_names:
                continue
            client = train_clients(suite, data_directory, work_directory)[0]
            print(f"{suite.model} on {client.client_id}, input {list(client.inputs.shape[1:])}")
            report_speedup(client)
            report_online_overhead(suite, client)
            if suite is DIGITS_SUITE:
                report_predict_memory(runner or Path(sys.executable).with_name("fedbn-predict"), client)


if __name__ == "__main__":
    main()
