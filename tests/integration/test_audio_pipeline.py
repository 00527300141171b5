"""Trains a federation on sounds, and uses its model through each command."""

import json
import subprocess

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from edge_client.cli.evaluate import evaluate_command
from edge_client.data.load import load_data
from export import Predictor, export_model
from export.cli.predict import main as predict_command
from fedbn_sim.simulator import run_simulation
from firmware_profiles.registry import list_profile_names, load_profile
from tests.support.audio import AUDIO_TASK, SAMPLE_RATE, write_sound
from tests.support.processes import BIN_DIRECTORY

pytestmark = pytest.mark.xdist_group("audio_pipeline")

FREQUENCIES_HZ = {"low": 300, "high": 1500}


def make_sound(label, seed, duration_s=0.25, sample_rate=SAMPLE_RATE):
    rng, times = np.random.default_rng(seed), np.arange(round(duration_s * sample_rate)) / sample_rate
    tone = 0.2 * np.sin(2 * np.pi * rng.uniform(0.9, 1.1) * FREQUENCIES_HZ[label] * times)
    return tone + rng.normal(0, 0.02 * np.sqrt(sample_rate / SAMPLE_RATE), len(times))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with the data and the stores of the clients "a" and "b", and the export "a.onnx"."""
    directory = tmp_path_factory.mktemp("audio")
    for client_id, gain in (("a", 1), ("b", 0.05)):
        for seed, label in enumerate([*FREQUENCIES_HZ] * 10):
            write_sound(directory / client_id / label / f"{seed}.wav", gain * make_sound(label, seed, 1))
    data = {client_id: load_data(AUDIO_TASK.data, directory / client_id) for client_id in "ab"}
    run_simulation(AUDIO_TASK.with_overrides(rounds={"count": 2}), data, state_dir=directory)
    export_model("a", directory / "a.onnx", state_dir=directory)
    return directory


def predict_labels(model_path, labels, transform=lambda samples: samples):
    predictor = Predictor(model_path)
    return [predictor.predict(transform(make_sound(label, 100 + seed))).label for seed, label in enumerate(labels)]


def run_predict(directory, *arguments, **options):
    arguments = [directory / "a.onnx", *arguments, "--state-dir", directory]
    return CliRunner().invoke(predict_command, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize(
    "profile",
    {profile.opset: profile for profile in map(load_profile, list_profile_names())}.values(),
    ids=lambda item: item.name,
)
def test_export_predicts_labels_at_each_opset_and_precision(directory, profile, precision, tmp_path):
    options = {"state_dir": directory, "profile": profile, "precision": precision, "data": directory / "a"}
    result = export_model("a", tmp_path / "a.onnx", **options)
    assert (result.metadata.precision, onnx.load(result.path).opset_import[0].version) == (precision, profile.opset)
    assert predict_labels(result.path, ["low", "high"] * 3) == ["low", "high"] * 3


def test_online_export_adapts_to_microphone_with_other_response(directory, tmp_path):
    def apply_microphone(samples):
        return np.diff(samples, 3, prepend=[0] * 3)

    labels = np.random.default_rng(0).choice(list(FREQUENCIES_HZ), 300).tolist()
    online_path = export_model("a", tmp_path / "a.onnx", state_dir=directory, bn="online", data=directory / "a").path
    frozen_accuracy, online_accuracy = (
        np.equal(predict_labels(path, labels, apply_microphone), labels)[-100:].mean()
        for path in (directory / "a.onnx", online_path)
    )
    assert frozen_accuracy < 0.8 and online_accuracy > 0.95


def test_evaluate_scores_each_window_and_writes_report(directory, tmp_path):
    arguments = ["--client-id", "b", "--state-dir", directory, "--data", directory / "b", "--json"]
    result = CliRunner().invoke(evaluate_command, list(map(str, [*arguments, "--report", tmp_path / "report.html"])))
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["confusion_matrix"] == [[40, 0], [0, 40]]
    assert "high" in (tmp_path / "report.html").read_text()


def test_predict_labels_other_formats_and_names_truncated_file(directory, tmp_path):
    write_sound(tmp_path / "1.flac", np.c_[(make_sound("high", 0, 0.25, 44_100),) * 2], 44_100, "PCM_24")
    (tmp_path / "2.wav").write_bytes((directory / "a/low/0.wav").read_bytes()[:9000])
    write_sound(tmp_path / "3.wav", make_sound("low", 0, 0.25, 16_000), 16_000, "PCM_U8")
    result = run_predict(directory, tmp_path)
    assert [line.split("\t")[1] for line in result.stdout.splitlines()] == ["high", "low"]
    assert result.exit_code == 1 and "2.wav: it is truncated" in result.stderr


def test_predict_prints_each_window_before_standard_input_ends(directory):
    options = ["--sample-rate", "48000", "--channels", "2", "--sample-format", "f32le", "--state-dir", directory]
    command = [BIN_DIRECTORY / "fedbn-predict", directory / "a.onnx", "-", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        # The resampler delays the second window of each write.
        for label, line_count, times in (("low", 1, "0.00-0.25"), ("high", 2, "0.50-0.75")):
            process.stdin.write(make_sound(label, 0, 0.5, 48_000).repeat(2).astype("<f4").tobytes())
            process.stdin.flush()
            lines = [process.stdout.readline().decode() for _ in range(line_count)]
            assert lines[-1].split("\t")[:2] == [f"standard input, {times} s", label]
        process.communicate()
    assert process.returncode == 0


def test_predict_reads_wav_from_standard_input_without_options(directory):
    result = run_predict(directory, "-", input=(directory / "a/high/1.wav").read_bytes())
    assert [line.split("\t")[1] for line in result.stdout.splitlines()] == ["high"] * 4


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-"], "standard input: it has no WAV header: for raw samples, pass --sample-rate"),
        (["-", "--channels", "2"], "--channels has no effect without --sample-rate"),
        (["a.wav", "--sample-rate", "8000"], "pass - as INPUT"),
    ],
)
def test_predict_rejects_incomplete_description_of_raw_samples(directory, arguments, expected_message):
    result = run_predict(directory, *arguments, input=bytes(8000))
    assert result.exit_code and expected_message in result.stderr
