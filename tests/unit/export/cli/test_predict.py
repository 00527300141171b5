import json
import subprocess

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from PIL import Image

from export.cli.predict import main
from tests.support.brokers import find_free_port
from tests.support.exports import DIGITS_TASK, export_test_model, get_digit_classifier, load_digit_splits, run_pytorch
from tests.support.onnx_files import write_color_classifier, write_sum_regressor
from tests.support.processes import BIN_DIRECTORY
from tests.support.video import make_gray_frame, write_video

_, IMAGES, LABELS = load_digit_splits()


@pytest.fixture
def image_directory(tmp_path):
    (directory := tmp_path / "images").mkdir()
    for index in (2, 0, 1):
        Image.fromarray(IMAGES[index, 0].astype(np.uint8)).save(directory / f"{index}.png")
    return directory


def run_predict(state_dir, *arguments, **options):
    arguments = [*map(str, arguments), "--state-dir", state_dir]
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def test_predict_prints_pytorch_probabilities_in_input_order(frozen_file, image_directory, tmp_path):
    result = run_predict(tmp_path, frozen_file, image_directory / "2.png", image_directory, "--json", "--top", "2")
    predictions, indices = [json.loads(line) for line in result.stdout.splitlines()], [2, 0, 1, 2]
    assert [prediction["label"] for prediction in predictions] == [str(label) for label in LABELS[indices]]
    exponentials = np.exp(run_pytorch(get_digit_classifier(), IMAGES[indices]))
    expected_scores = exponentials.max(1) / exponentials.sum(1)
    assert [prediction["score"] for prediction in predictions] == pytest.approx(expected_scores, abs=1e-4)
    assert all(len(prediction["top"]) == 2 for prediction in predictions)


def test_predict_reports_invalid_inputs_and_processes_valid_ones(frozen_file, image_directory, tmp_path):
    corrupt_path, valid_path = image_directory / "1.png", image_directory / "2.png"
    corrupt_path.write_bytes(b"not an image")
    result = run_predict(tmp_path, frozen_file, tmp_path / "missing.png", corrupt_path, valid_path)
    assert result.exit_code == 1
    assert result.stdout.split("\t")[:2] == [str(valid_path), str(LABELS[2])]
    assert "missing.png" in result.stderr and "1.png" in result.stderr


def test_predict_streams_stdin_without_torch_and_reloads_new_export(online_file, image_directory, tmp_path):
    command = [BIN_DIRECTORY / "fedbn-predict", online_file, "-", "--json", "--state-dir", tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def request_prediction():
            print(image_directory / "0.png", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        assert request_prediction().items() >= {"label": str(LABELS[0]), "drift": 0}.items()
        loaded_libraries = str(psutil.Process(process.pid).memory_maps())
        assert "libtorch" not in loaded_libraries and "pydantic" not in loaded_libraries
        biased_model = get_digit_classifier()
        biased_model.head.bias.data[LABELS[0] - 1] += 100
        export_test_model(biased_model, DIGITS_TASK.data, online_file)
        assert request_prediction()["label"] == str((LABELS[0] - 1) % 10)
    assert process.returncode == 0


@pytest.mark.parametrize("uses_stdin", [False, True])
@pytest.mark.parametrize("bad_row", [b"9,ERR", b"9,1,2,3", b"9,\xff\xfe", b"3e38,3e38", b"9,inf"])
def test_predict_names_bad_row_and_predicts_all_others(tmp_path, bad_row, uses_stdin):
    rows = [bad_row if index == 9 else b"%d,1" % index for index in range(100)]
    (path := tmp_path / "rows.csv").write_bytes(b"\n".join([b"a,b", *rows]))
    model_path = write_sum_regressor(tmp_path / "a.onnx")
    result = run_predict(tmp_path, model_path, "-" if uses_stdin else path, "--json", input=path.read_bytes())
    assert [json.loads(line)["label"] for line in result.stdout.splitlines()] == [*range(1, 10), *range(11, 101)]
    assert result.exit_code == 1
    (error_line,) = result.stderr.splitlines()
    assert "row 11" in error_line or "line 11" in error_line


def test_min_score_omits_labels_and_keeps_one_line_per_input(tmp_path):
    model_path = write_color_classifier(tmp_path / "a.onnx")
    for name, color in {"1": (250, 0, 0), "2": (100, 100, 0)}.items():
        Image.new("RGB", (8, 8), color).save(tmp_path / f"{name}.png")
    arguments = [tmp_path, model_path, tmp_path / "1.png", tmp_path / "2.png", "--min-score"]
    lines = run_predict(*arguments, "0.5").stdout.splitlines()
    assert [line.split("\t")[1:] for line in lines] == [["red", "0.987"], ["-", "0.468"]]  # e^5/(e^5+2), e^2/(2e^2+1)
    assert json.loads(run_predict(*arguments, "0.5", "--json").stdout.splitlines()[1])["label"] is None
    lines = run_predict(*arguments, "0.1", "--top", "3", "--json").stdout.splitlines()
    assert [list(json.loads(line)["top"]) for line in lines] == [["red"], ["red", "green"]]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["-", "--min-score", "0.5"], "have no score"),
        (["-", "--min-score", "80"], "expected 0 to 1"),
        (["-", "--topic", "a"], "--topic has no effect without --publish"),
        (["-", "--publish", "mqtt://127.0.0.1:PORT", "--topic", "a/#"], "--topic is 'a/#'"),
        (["-", "--camera", "a.mp4"], "not both"),
        (["--camera", "a.mp4"], "requires a model of images"),
        (["rtsp://admin:secret@camera.invalid"], "pass it as --camera"),
    ],
)
def test_predict_refuses_invalid_options(tmp_path, monkeypatch, arguments, expected_text):
    monkeypatch.chdir(tmp_path)
    write_video("a.mp4", [make_gray_frame(0)])
    arguments = [argument.replace("PORT", str(find_free_port())) for argument in arguments]
    result = run_predict(tmp_path, write_sum_regressor(tmp_path / "a.onnx"), *arguments)
    assert result.exit_code != 0 and expected_text in result.stderr
    assert "secret" not in result.stderr


def test_predict_does_not_publish_to_broker_from_environment(tmp_path):
    variables = {"FEDBN_BROKER": f"mqtt://127.0.0.1:{find_free_port()}", "FEDBN_PASSWORD": "secret"}
    result = run_predict(tmp_path, write_sum_regressor(tmp_path / "a.onnx"), "-", input="a,b\n1,2\n", env=variables)
    assert (result.exit_code, result.stderr) == (0, "")
