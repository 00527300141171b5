"""An exported classifier of each modality flags the inputs of a broken sensor."""

import json

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

from edge_client.data.datasets import ArrayDataset, DatasetSplits
from export import Predictor, export_model
from export.cli.predict import main as predict_command
from fedbn.task import parse_task
from fedbn_sim.simulator import run_simulation

TRAIN_COUNT, TEST_COUNT = 150, 100
LABELS = np.arange(TRAIN_COUNT + TEST_COUNT) % 2
WORDS = ["the", "pump", "fan", "is", "was", "very", "loud", "quiet", "today", "again"]


def make_tones(rng, length):
    phases = np.where(LABELS, 0.3, 1.1)[:, None] * np.arange(length) + rng.uniform(0, 7, (len(LABELS), 1))
    tones = 0.2 * np.sin(phases) * rng.uniform(0.7, 1.3, (len(LABELS), 1)) + rng.normal(0, 0.05, phases.shape)
    hum = 0.2 * np.sin(0.04 * np.arange(length))
    return tones, [np.zeros(length), np.ones(length), np.sign(tones[0]), rng.normal(0, tones.std(), length), hum]


def make_images(rng):
    rows, columns = np.indices((16, 16))
    images = [
        120
        + rng.uniform(40, 80) * np.sin((columns if label else rows) / 3 + rng.uniform(0, 7))
        + rng.normal(0, 5, (16, 16))
        for label in LABELS
    ]
    return np.uint8(images), [np.full((16, 16), level, np.uint8) for level in (0, 120, 255)] + [
        rng.integers(0, 256, (16, 16), np.uint8)
    ]


def make_rows(rng):
    rows = rng.normal([50, 1000, 3], [5, 20, 0.2], (len(LABELS), 3)) + LABELS[:, None] * [10, 0, 0]
    return rows, [np.zeros(3), np.full(3, 65535), np.full(3, np.nan), np.array([3e38, 1000, 3])]


def make_texts(rng):
    texts = [" ".join(rng.permutation(WORDS)[: rng.integers(3, 8)]) for _ in LABELS]
    return texts, ["pump " * 12, "xqz vvkj wplm qqrt zxcv"]


CASES = {
    "series": ({"shape": [1, 128]}, "cnn-1d", lambda rng: make_tones(rng, 128)),
    "audio": ({"shape": [2000], "sample_rate": 8000}, "audio-cnn", lambda rng: make_tones(rng, 2000)),
    "image": ({"shape": [1, 16, 16]}, "cnn-small", make_images),
    "table": ({"features": ["a", "b", "c"]}, "mlp", make_rows),
    "text": ({"shape": [16], "buckets": 512}, "transformer", make_texts),
}


def train_classifier(kind, state_dir):
    """Return samples that were not trained on, and faulty samples."""
    table, model_name, make_samples = CASES[kind]
    task = parse_task(
        {
            "data": {"kind": kind, "classes": ["a", "b"], **table},
            "model": {"name": model_name},
            "train": {"augment": []},
            "rounds": {"count": 2},
        }
    )
    samples, faults = make_samples(np.random.default_rng(0))
    inputs = np.stack([task.data.create_decoder().convert_sample(sample) for sample in samples[:TRAIN_COUNT]])
    run_simulation(task, {"a": DatasetSplits(ArrayDataset(inputs, LABELS[:TRAIN_COUNT]))}, state_dir=state_dir)
    return samples[TRAIN_COUNT:], faults


@pytest.mark.parametrize("kind", CASES)
def test_classifier_flags_faults_and_few_real_samples(kind, tmp_path):
    samples, faults = train_classifier(kind, tmp_path)
    predictor = Predictor(export_model("a", tmp_path / "a.onnx", state_dir=tmp_path, profile="jetson-nano").path)
    assert [predictor.predict(fault).is_anomaly for fault in faults] == [True] * len(faults)
    assert sum(predictor.predict(sample).is_anomaly for sample in samples) <= 3


def test_anomaly_score_is_equal_for_all_export_modes_and_adds_no_graph_output(tmp_path):
    samples, faults = train_classifier("series", tmp_path)
    calibration_data = [(sample, 0) for sample in samples]
    scores = []
    for options, expected_outputs in (
        ({}, ["logits"]),
        ({"precision": "int8"}, ["logits"]),
        ({"bn": "online"}, ["logits", "bn_state_out"]),
    ):
        path = export_model(
            "a", tmp_path / "a.onnx", state_dir=tmp_path, data=calibration_data, force=True, **options
        ).path
        assert [output.name for output in onnxruntime.InferenceSession(path).get_outputs()] == expected_outputs
        predictor = Predictor(path)
        scores.append([predictor.predict(sample).anomaly_score for sample in [*samples[:9], *[faults[0]] * 100]])
    assert scores[0] == scores[1] == scores[2]
    assert np.median(scores[0][:9]) < 1 < scores[0][-1]


def test_predict_command_marks_anomalies_in_text_and_json(tmp_path):
    train_classifier("table", tmp_path)
    model_path = export_model("a", tmp_path / "a.onnx", state_dir=tmp_path).path

    def run_command(*options):
        arguments = [str(model_path), "-", "--state-dir", str(tmp_path), *options]
        return CliRunner().invoke(predict_command, arguments, "a,b,c\n50,1000,3\n0,0,0\n").stdout.splitlines()

    assert [len(line.split("\t")) for line in run_command()] == [3, 4]
    assert run_command()[1].split("\t")[3].startswith("anomaly=")
    records = list(map(json.loads, run_command("--json")))
    assert [(record["anomaly_score"] > 1, record["is_anomaly"]) for record in records] == [(False, False), (True, True)]
