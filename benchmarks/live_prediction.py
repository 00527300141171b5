"""CPU time and memory of fedbn-predict --camera --publish: python -m benchmarks.live_prediction

The baseline is a loop that only decodes, resizes and runs the model and its anomaly monitor. Both read the same H.264
video, from a file and from a TCP stream on loopback. They run as two processes that take turns, so that both see the
same machine load.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import av
import click
import numpy as np
import psutil

from benchmarks.measurement import describe_machine
from fedbn.model_factory import build_model
from fedbn.models.anomaly.input_monitor import fit_input_monitor
from fedbn.models.reference import record_reference
from fedbn.task import parse_task
from tests.support.brokers import Mosquitto
from tests.support.exports import export_test_model
from tests.support.mqtt_client import MqttTestClient
from tests.support.processes import BIN_DIRECTORY
from tests.support.video import write_video

WIDTH, HEIGHT = 320, 240
BLOCK_FRAME_COUNT = 100
WARMUP_FRAME_COUNT = 200
_LOOKAHEAD_FRAME_COUNT = 2  # FFmpeg's demuxer and parser each end a frame when the next one starts
_PROBE_FRAME_COUNT = 100
_MONITOR_SAMPLE_COUNT = 100

# The baseline prints a line as long as a prediction for each frame, because that is how it is measured and paused.
BASELINE_PROGRAM = """
import base64, sys
import av, numpy as np, onnxruntime
from PIL import Image

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
monitor_text = session.get_modelmeta().custom_metadata_map["input_monitor"]
monitor = onnxruntime.InferenceSession(base64.b64decode(monitor_text), options)
height, width = session.get_inputs()[0].shape[2:]
reformatter = av.video.reformatter.VideoReformatter()
container = av.open(sys.argv[3], container_options={"analyzeduration": "1000000"})
for number, frame in enumerate(container.decode(video=0), 1):
    if sys.argv[2] == "ffmpeg":
        pixels = reformatter.reformat(frame, width, height, "rgb24", interpolation=0x2002, threads=1).to_ndarray()
    else:
        image = Image.fromarray(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    inputs = {"input": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}
    session.run(None, inputs), monitor.run(None, inputs)
    sys.stdout.write('{"input": "frame %d"}%80s\\n' % (number, ""))
    sys.stdout.flush()
"""


class MeasuredProcess:
    """Runs `command` with a video source appended: `video_path`, or a stream of `packets` if they are given."""

    def __init__(self, stack: ExitStack, command: list, video_path: Path, packets: list[bytes] | None) -> None:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        source = f"tcp://127.0.0.1:{listener.getsockname()[1]}" if packets else video_path
        environment = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}
        self._child = subprocess.Popen([*command, source], stdout=subprocess.PIPE, env=environment, pipesize=4096)
        stack.callback(self._child.kill)
        self._packets, self._sent_count = packets, 0
        self.frame_number = self.prediction_count = 0
        if packets:
            self._connection = stack.enter_context(listener.accept()[0])
            self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def advance_to(self, frame_number: int) -> None:
        """Read predictions up to `frame_number`. A stream sends each frame only when the last one was predicted.

        The process then blocks: on its input if that is a stream, and otherwise on its small output pipe.
        """
        assert self._child.stdout is not None
        while self.frame_number < frame_number:
            required_count = max(self.frame_number + 1 + _LOOKAHEAD_FRAME_COUNT, _PROBE_FRAME_COUNT)
            if self._packets and required_count > self._sent_count:
                self._connection.sendall(b"".join(self._packets[self._sent_count : required_count]))
                self._sent_count = required_count
            self.frame_number = int(json.loads(self._child.stdout.readline())["input"].rpartition(" ")[2])
            self.prediction_count += 1

    def sample_usage(self) -> tuple[float, int, float]:
        """Return the CPU seconds of all threads, the prediction count and the resident MiB."""
        process = psutil.Process(self._child.pid)
        return sum(process.cpu_times()[:2]), self.prediction_count, process.memory_info().rss / 2**20


def generate_frames(frame_count: int) -> Iterator[np.ndarray]:
    """Yield a textured scene that pans by one pixel a frame."""
    blocks = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    scene = blocks.repeat(8, 0).repeat(8, 1)
    return (np.roll(scene, index, 1) for index in range(frame_count))


def export_random_model(name: str, size: int, path: Path) -> Path:
    """Export a classifier with random weights, and with an anomaly monitor as a trained one has."""
    data = {"kind": "image", "shape": [3, size, size], "classes": list("0123456789")}
    task = parse_task({"data": data, "model": {"name": name}})
    model = build_model(task).eval()
    inputs = np.random.default_rng(0).uniform(0, 255, (_MONITOR_SAMPLE_COUNT, 3, size, size)).astype(np.float32)
    reference = record_reference(model, inputs[:2]) | fit_input_monitor(task.data, len(inputs), inputs.__getitem__)
    return export_test_model(model, task.data, path, reference=reference).path


def report_source(model_path: Path, video_path: Path, is_stream: bool, frame_count: int, scaler: str) -> None:
    with av.open(str(video_path)) as container:
        offsets = [packet.pos for packet in container.demux() if packet.size]
    content = video_path.read_bytes()
    packets = [content[start:end] for start, end in zip([0, *offsets[1:]], [*offsets[1:], None], strict=True)]
    with ExitStack() as stack:
        broker = stack.enter_context(Mosquitto(video_path.parent))
        subscriber = stack.enter_context(MqttTestClient(broker.url, topics=["fedbn/#"])).wait_for_connect()
        predict_command = [BIN_DIRECTORY / "fedbn-predict", model_path, "--json", "--threads", "1"]
        predict_command += ["--state-dir", video_path.parent, "--publish", broker.url, "--camera"]
        processes = [
            MeasuredProcess(stack, command, video_path, packets if is_stream else None)
            for command in ([sys.executable, "-c", BASELINE_PROGRAM, model_path, scaler], predict_command)
        ]
        usages = []
        for frame_number in range(BLOCK_FRAME_COUNT, WARMUP_FRAME_COUNT + frame_count + 1, BLOCK_FRAME_COUNT):
            for process in processes:
                process.advance_to(frame_number)
            if frame_number >= WARMUP_FRAME_COUNT:
                usages.append([process.sample_usage() for process in processes])
        for _ in range(processes[1].prediction_count):
            subscriber.wait_for_payload()  # raises if a prediction was lost
    cpu_s, prediction_counts, resident_mib = np.transpose(usages)
    baseline_ms, predict_ms = 1000 * (cpu_s[:, -1] - cpu_s[:, 0]) / (prediction_counts[:, -1] - prediction_counts[:, 0])
    print(
        f"  {'stream' if is_stream else 'file':6} {baseline_ms:6.2f} ms baseline, {predict_ms:6.2f} ms fedbn-predict "
        f"({predict_ms / baseline_ms - 1:+.1%}); {resident_mib[1, 0]:.1f} MiB at the start, "
        f"{resident_mib[1, -1]:.1f} at the end, {resident_mib[1].max():.1f} at most; "
        f"{prediction_counts[1, -1] - prediction_counts[1, 0]:,.0f} predictions, all received",
        flush=True,
    )


@click.command(help=__doc__)
@click.option(
    "--model",
    "models",
    type=(str, int, int),
    multiple=True,
    default=[("mobilenet-v2", 160, 2000), ("cnn-small", 64, 10_000)],
    show_default=True,
    metavar="NAME SIZE FRAMES",
    help="A built-in model, its input size in pixels, and the number of frames to measure.",
)
@click.option(
    "--scaler",
    type=click.Choice(["pillow", "ffmpeg"]),
    default="pillow",
    show_default=True,
    help="How the baseline resizes a frame. fedbn-predict uses FFmpeg.",
)
def main(models: tuple[tuple[str, int, int], ...], scaler: str) -> None:
    print(f"{describe_machine()}; {WIDTH} x {HEIGHT} H.264; CPU time per frame")
    with tempfile.TemporaryDirectory() as directory:
        for name, size, frame_count in models:
            frames = generate_frames(WARMUP_FRAME_COUNT + frame_count + 3 * BLOCK_FRAME_COUNT)
            video_path = write_video(Path(directory, "video.ts"), frames, preset="ultrafast", g="25", bf="0")
            model_path = export_random_model(name, size, Path(directory, f"{name}.onnx"))
            print(f"{name} at {size} px, with random weights")
            for is_stream in (False, True):
                report_source(model_path, video_path, is_stream, frame_count, scaler)


if __name__ == "__main__":
    main()
