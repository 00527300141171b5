"""The commands on an emulated ARM core, with aarch64 wheels. `make test-arm` creates the environment."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from export import Predictor
from tests.support.audio import export_untrained_model, make_tone, write_sound
from tests.support.brokers import Mosquitto
from tests.support.processes import Processes

pytestmark = pytest.mark.timeout(1800)

ARM_BIN_DIRECTORY = Path(os.environ["FEDBN_ARM_VENV"], "bin").absolute()
RELEASE_DIRECTORY = Path(__file__).parents[1] / "compatibility/release_62f07ee"
PROFILE_BY_CORE = {"cortex-a53": "raspberry-pi-3b-plus", "cortex-a76": "raspberry-pi-5"}
TIMEOUT_S = 900
TASK = """
data = {kind = "series", shape = [1, 32], classes = ["low", "high"]}
model.name = "cnn-1d"
rounds = {count = 3, silence_s = 120}
"""


class EmulatedBoard:
    def __init__(self, processes, core):
        self.processes, self.core, self.profile = processes, core, PROFILE_BY_CORE[core]

    def start(self, program, *arguments):
        env = {"QEMU_CPU": self.core, "FEDBN_PROFILE": self.profile}
        return self.processes.start(ARM_BIN_DIRECTORY / program, *arguments, env=env)

    def run_json(self, program, *arguments):
        output = self.start(program, *arguments, "--json").assert_success(TIMEOUT_S)
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


@pytest.fixture(
    scope="module", params=[pytest.param(core, marks=pytest.mark.xdist_group(core)) for core in PROFILE_BY_CORE]
)
def board(request, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp(request.param)) as processes:
        yield EmulatedBoard(processes, request.param)


@pytest.fixture(scope="module")
def finished_run(board):
    """Train one ARM client and one x86 client together with default settings."""
    processes = board.processes
    (task_file := processes.directory / "task.toml").write_text(TASK)
    with Mosquitto(processes.directory / "mosquitto") as broker:
        options = ["--broker", broker.url, "--keepalive", "300"]
        arm_data = RELEASE_DIRECTORY / "data/a-series.npz"
        for process in [
            board.start("edge-client", "join", "--client-id", "arm", "--data", arm_data, *options),
            processes.join("x86", RELEASE_DIRECTORY / "data/b-series.npz", *options),
            processes.serve(task_file, *options),
        ]:
            process.assert_success(TIMEOUT_S)


def assert_predictions_match_host(board, model_path, input_path, tolerance):
    actual = board.run_json("fedbn-predict", model_path, input_path)
    expected = list(Predictor(model_path).predict_path(input_path))
    assert [output["label"] for output in actual] == [prediction.label for prediction in expected]
    scores = [prediction.score for prediction in expected]
    assert [output["score"] for output in actual] == pytest.approx(scores, abs=tolerance)
    return actual


def test_emulated_core_has_expected_instruction_set(board):
    script = "import ctypes, platform; print(platform.machine(), ctypes.CDLL(None).getauxval(16) >> 20 & 1)"
    has_dot_product = board.core == "cortex-a76"  # bit 20 of AT_HWCAP
    assert board.start("python", "-c", script).assert_success().split() == ["aarch64", f"{has_dot_product:d}"]


def test_fleet_ends_with_identical_shared_weights_on_arm_and_x86(board, finished_run):
    statuses = [board.processes.get_client_status(client_id) for client_id in ("arm", "x86")]
    assert statuses[0]["weights"] == statuses[1]["weights"]
    assert [(status["rounds_trained"], status["scores"]["accuracy"]) for status in statuses] == [(3, 100)] * 2


@pytest.mark.parametrize(
    "option", ["--bn=frozen", "--bn=online", "--precision=int8"], ids=["frozen_bn", "online_bn", "int8"]
)
def test_export_on_arm_predicts_correct_labels(board, finished_run, option, tmp_path):
    model_path = tmp_path / "model.onnx"
    board.start("fedbn-export", "--client-id", "arm", "-o", model_path, option).assert_success(TIMEOUT_S)
    tolerance = 0.05 if "int8" in option else 1e-4
    outputs = assert_predictions_match_host(board, model_path, RELEASE_DIRECTORY / "data/new-series.npz", tolerance)
    assert [output["label"] for output in outputs] == ["low", "high"] * 3


def test_image_reader_matches_host(board, tmp_path):
    images = np.load(RELEASE_DIRECTORY / "data/new-image.npz")["x_train"]
    for image, suffix in zip(images, ("jpg", "png", "webp", "tif", "bmp", "avif"), strict=True):
        Image.fromarray(image).resize((40, 30)).save(tmp_path / f"frame.{suffix}")
    assert len(assert_predictions_match_host(board, RELEASE_DIRECTORY / "onnx/image.onnx", tmp_path, 1e-3)) == 6


@pytest.mark.parametrize(
    ("model_name", "data_name"), [("table", "table.csv"), ("text", "text.csv"), ("online", "series.npz")]
)
def test_table_text_and_series_readers_match_host(board, model_name, data_name):
    model_path = RELEASE_DIRECTORY / f"onnx/{model_name}.onnx"
    assert len(assert_predictions_match_host(board, model_path, RELEASE_DIRECTORY / f"data/new-{data_name}", 1e-4)) == 6


def test_audio_reader_and_front_end_match_host(board, tmp_path):
    model_path = export_untrained_model(tmp_path / "model.onnx", profile=board.profile)
    for name, sample_rate, subtype in (
        ("a.wav", 8000, "PCM_16"),
        ("b.wav", 48000, "FLOAT"),
        ("c.flac", 44100, "PCM_24"),
    ):
        write_sound(tmp_path / "sounds" / name, make_tone(440, 0.5, sample_rate), sample_rate, subtype)
    assert len(assert_predictions_match_host(board, model_path, tmp_path / "sounds", 1e-3)) == 6


def test_doctor_passes(board):
    results = {result["check"]: result for result in board.run_json("edge-client", "doctor")}
    assert results["board"]["found"].startswith(f"aarch64, profile {board.profile}")
    assert (results["torch"]["level"], results["onnxruntime"]["level"]) == ("ok", "ok")
