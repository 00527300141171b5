"""A small detector from label files through a run with secure aggregation to evaluation, export and prediction."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from edge_client.cli.evaluate import evaluate_command
from edge_client.data.load import load_data
from edge_client.training.trainer import Trainer
from export import Predictor, export_model
from export.cli.predict import main as predict_command
from fedbn.errors import FedbnError
from fedbn.model_factory import build_model
from fedbn.models.introspection import get_signature
from fedbn.task import parse_task
from fedbn.task_types.object_detection.boxes import compute_iou
from fedbn_sim.simulator import limit_to_one_thread, run_simulation
from tests.support.data_loading import write_file
from tests.support.detection import DATA_TABLE, build_small_detector, write_scene, write_yolo_site
from tests.support.video import write_video

TASK = parse_task({"data": DATA_TABLE, "model": {"name": "custom"}, "rounds": {"count": 5}})
OBJECTS = [("blue", (40, 60, 200, 280)), ("red", (300, 40, 450, 220))]
SCENE_SIZE = (512, 384)


def train_detector(directory, task, site_paths):
    model_file = write_file(directory / "net.py", "from tests.support.detection import build_small_detector\n")
    data = {path.name: load_data(task.data, path) for path in site_paths}
    options = {"state_dir": directory / "state", "trainer_factory": limit_to_one_thread()}
    return run_simulation(task, data, model=f"{model_file}:build_small_detector", **options)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("detection")
    sites = [write_yolo_site(directory / name, 60, seed) for seed, name in enumerate("ab")]
    result = train_detector(directory, TASK, sites)
    export_model("a", directory / "a.onnx", state_dir=directory / "state")
    scene = write_scene(directory / "scene.png", OBJECTS, SCENE_SIZE)
    return SimpleNamespace(
        result=result, state_dir=directory / "state", site=sites[0], model=directory / "a.onnx", scene=scene
    )


def invoke_command(command, *arguments):
    result = CliRunner().invoke(command, list(map(str, arguments)))
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def assert_finds_objects(detections):
    detections = sorted(detections[:2], key=lambda detection: detection["label"])
    assert [detection["label"] for detection in detections] == ["blue", "red"]
    ious = compute_iou(np.array([detection["box"] for detection in detections]), np.array([box for _, box in OBJECTS]))
    assert ious.min() > 0.6


def test_run_learns_boxes_and_keeps_batch_norm_local(run):
    assert TASK.privacy.secure_aggregation
    assert all(metrics["ap50"] > 90 for metrics in run.result.metrics.values())
    assert not any("norm" in name for name in run.result.shared_tensors)


def test_evaluate_reproduces_metrics_for_each_class_and_draws_mistakes(run, tmp_path):
    options = ["--client-id", "a", "--state-dir", run.state_dir]
    record = json.loads(invoke_command(evaluate_command, *options, "--data", run.site, "--json"))
    assert record["ap50"] > 90
    assert record["ap50"] == pytest.approx(np.mean([metrics["ap50"] for metrics in record["per_class"].values()]))
    swapped_site = write_yolo_site(tmp_path / "swapped", 4, classes=["blue", "red"])
    output = invoke_command(evaluate_command, *options, "--data", swapped_site, "--report", tmp_path / "report.html")
    assert "objects" in output
    report = (tmp_path / "report.html").read_text()
    assert report.count("data:image/png") == 4 and "2 missed" in report


def test_predict_prints_and_draws_boxes_in_original_pixels(run, tmp_path):
    record = json.loads(invoke_command(predict_command, run.model, run.scene, "--json", "--annotate", tmp_path))
    assert_finds_objects(record["detections"])
    assert record["detections"] == Predictor(run.model).predict(run.scene).detections
    x1, y1, _, y2 = map(round, record["detections"][0]["box"])
    with Image.open(tmp_path / "scene.jpg") as annotated, Image.open(run.scene) as original:
        is_changed = np.abs(np.array(annotated, int) - np.array(original)).max(2) > 50
    assert is_changed[y1:y2, x1 - 1 : x1 + 2].any(1).mean() > 0.9 and is_changed.mean() < 0.1

    output = invoke_command(predict_command, run.model, run.scene, "--min-score", 1, "--annotate", tmp_path)
    assert output == f"{run.scene}\t-\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scene-2.jpg", "scene.jpg"]


def test_predict_detects_and_draws_video_frames(run, tmp_path):
    video = write_video(tmp_path / "a.mp4", [np.array(Image.open(run.scene))] * 2)
    output = invoke_command(predict_command, run.model, "--camera", video, "--json", "--annotate", tmp_path / "out")
    assert len(list((tmp_path / "out").iterdir())) == len(output.splitlines()) == 2
    assert_finds_objects(json.loads(output.splitlines()[1])["detections"])


@pytest.mark.parametrize(("profile", "precision", "opset"), [("generic", "fp32", None), ("jetson-nano", "int8", 14)])
def test_graph_returns_same_boxes_as_predictor(run, tmp_path, profile, precision, opset):
    path = tmp_path / "a.onnx"
    export_model("a", path, state_dir=run.state_dir, profile=profile, precision=precision, data=run.site)
    assert opset in (None, onnx.load(path).opset_import[0].version)
    inputs = np.full((2, 3, 64, 64), 114, np.float32)
    inputs[1, :, :48] = np.array(Image.open(run.scene).resize((64, 48), Image.Resampling.BILINEAR)).transpose(2, 0, 1)

    [rows] = onnxruntime.InferenceSession(path).run(["detections"], {"input": inputs})

    rows = rows[(rows[:, 0] == 1) & (rows[:, 5] >= 0.3)]
    expected = Predictor(path).predict(run.scene).detections
    assert_finds_objects(expected)
    for row, detection in zip(rows[np.argsort(-rows[:, 5])], expected, strict=True):
        assert DATA_TABLE["classes"][int(row[6])] == detection["label"]
        assert [*(8 * row[1:5]), row[5]] == pytest.approx([*detection["box"], detection["score"]], abs=0.06)


def test_export_keeps_better_detector_and_replaces_worse_one(run, tmp_path):
    train_detector(tmp_path, TASK.with_overrides(rounds={"count": 1}, train={"lr": 1e-5}), [run.site])
    output = shutil.copy(run.model, tmp_path / "a.onnx")
    with pytest.raises(FedbnError, match=r"clearly worse.* % ap50"):
        export_model("a", output, state_dir=tmp_path / "state", data=run.site)
    export_model("a", output, state_dir=tmp_path / "state", force=True)
    export_model("a", output, state_dir=run.state_dir, data=run.site)
    assert_finds_objects(Predictor(output).predict(run.scene).detections)


@pytest.mark.parametrize("name", ["mobilenet-v2", "resnet18"])
def test_built_in_backbone_is_frozen_and_has_task_output_shape(name):
    task = TASK.with_overrides(model={"name": name, "trainable": "head"}, data={"shape": [1, 32, 96]})
    model = build_model(task).eval()
    assert model(torch.zeros(2, 1, 32, 96)).shape == (2, 4 * 12 + 2 * 6 + 3, 6)
    weights = [tensor for tensor in get_signature(model, "tail") if tensor.role == "weight"]
    assert all(tensor.is_frozen == tensor.name.startswith("backbone.") for tensor in weights)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"data": {"shape": [3, 100, 64]}}, "multiples of 32"),
        ({"data": {"kind": "series", "shape": [1, 32]}}, "requires kind image"),
        ({"data": {"classes": list(range(1001))}}, "limit of 1,000"),
        ({"model": {"name": "cnn-small"}}, "use resnet18, mobilenet-v2"),
        ({"privacy": {"epsilon": 8}}, "does not cover task_type object_detection"),
    ],
)
def test_task_is_refused_when_detection_cannot_support_it(overrides, expected_message):
    with pytest.raises(FedbnError, match=expected_message):
        TASK.with_overrides(**overrides)


@pytest.mark.parametrize(("class_names", "is_fitted"), [(["red", "blue"], True), (["red", "blue", "absent"], False)])
def test_final_model_is_fitted_locally_unless_client_lacks_class(run, class_names, is_fitted):
    task = TASK.with_overrides(data={"classes": class_names})
    trainer = Trainer(task, load_data(task.data, run.site), client_id="a", model=build_small_detector(task.data))
    shared_tensors = {name: array.copy() for name, array in trainer.get_tensors().items()}
    trainer.finalize_model(shared_tensors, is_late_joiner=False)
    name = "head.predictor.weight"
    assert np.array_equal(trainer.get_tensors()[name], shared_tensors[name]) != is_fitted
