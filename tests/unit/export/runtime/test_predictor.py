import numpy as np
import onnx
import pytest
from PIL import Image

from export import Predictor
from export.metadata import get_installed_version
from fedbn.errors import FedbnError
from tests.support.exports import export_digit_classifier, load_digit_splits
from tests.support.onnx_files import write_color_classifier, write_onnx_file, write_sum_regressor

_, IMAGES, LABELS = load_digit_splits()


@pytest.mark.parametrize(
    ("properties", "expected_message"),
    [({}, "fedbn-export"), ({"fedbn_format": "3"}, "upgrade"), ({"fedbn_format": "1"}, "corrupt")],
)
def test_predictor_rejects_invalid_metadata(frozen_file, properties, expected_message):
    model = onnx.load(frozen_file)
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, frozen_file)
    with pytest.raises(FedbnError, match=expected_message):
        Predictor(frozen_file)


def test_predictor_rejects_truncated_or_missing_file(frozen_file, tmp_path):
    frozen_file.write_bytes(frozen_file.read_bytes()[:1000])
    with pytest.raises(FedbnError, match="cannot load"):
        Predictor(frozen_file)
    with pytest.raises(FedbnError, match="no model file"):
        Predictor(tmp_path / "missing.onnx")


def test_predictor_keeps_loaded_model_until_replacement_is_complete(frozen_file, tmp_path):
    predictor = Predictor(frozen_file)
    new_content = export_digit_classifier(tmp_path / "b.onnx", round_number=2).path.read_bytes()
    for content, expected_round in ((new_content[:5000], 1), (new_content, 2)):
        frozen_file.write_bytes(content)
        assert predictor.predict(IMAGES[0]).label == str(LABELS[0])
        assert predictor.metadata.round == expected_round


@pytest.mark.parametrize(
    ("data_overrides", "expected_text"),
    [
        ({"kind": "point_cloud"}, "kind 'point_cloud'"),
        ({"kind": "Image"}, "kind 'Image'"),
        ({"kind": ["image", "text"]}, "kind ..image., .text.."),
        ({"task_type": "segmentation"}, "task_type 'segmentation'"),
        ({"task_type": "ranking", "classes": []}, "task_type 'ranking'"),
        ({"decoder_version": 99}, "decoder_version 99"),
    ],
)
def test_predictor_refuses_unknown_plugin_and_names_required_release(tmp_path, data_overrides, expected_text):
    path = write_color_classifier(tmp_path / "a.onnx", data_overrides, fedbn_version="9.1.0")
    with pytest.raises(FedbnError, match=rf"a.onnx .*({expected_text}).*upgrade fedbn-edge from .* to 9\.1\.0"):
        Predictor(path)
    with pytest.raises(FedbnError, match=f"a release newer than {get_installed_version()}"):
        Predictor(write_color_classifier(path, data_overrides))


@pytest.mark.parametrize(
    "frame",
    [
        np.full((8, 8, 3), [200, 90, 10], np.uint8),
        np.full((48, 64, 3), [200, 90, 10], np.uint8),
        np.full((20, 30, 4), [200, 90, 10, 255], np.uint8),
        np.full((20, 30, 3), [200, 90, 10], np.uint8).transpose(2, 0, 1),
    ],
    ids=lambda frame: str(frame.shape),
)
def test_predict_reads_rgb_unless_channel_order_is_bgr(tmp_path, frame):
    predictor = Predictor(write_color_classifier(tmp_path / "a.onnx"))
    assert list(predictor.predict(frame).top(3)) == ["red", "green", "blue"]
    assert list(predictor.predict(frame, channel_order="bgr").top(3)) == ["blue", "green", "red"]
    with pytest.raises(FedbnError, match="channel_order"):
        predictor.predict(frame, channel_order="grb")


def test_predict_lines_reports_bad_row_before_reading_next_line(tmp_path):
    events = []

    def generate_lines():
        for line in ("a,b", "1,2", "1,x", "3e38,3e38", "3,4"):
            events.append(line)
            yield f"{line}\n"

    predictor = Predictor(write_sum_regressor(tmp_path / "a.onnx"))
    for prediction in predictor.predict_lines(generate_lines(), lambda error: events.append("error")):
        events.append(prediction.label)
    assert events == ["a,b", "1,2", 3, "1,x", "error", "3e38,3e38", "error", "3,4", 7]


def test_predict_path_raises_after_last_sample_without_error_handler(tmp_path):
    (path := tmp_path / "a.csv").write_text("a,b\n1,2\n1,x\n3,4\n5,y\n5,6\n")
    labels = []
    with pytest.raises(FedbnError, match=r"2 samples failed.*row 3"):
        labels.extend(result.label for result in Predictor(write_sum_regressor(tmp_path / "a.onnx")).predict_path(path))
    assert labels == [3, 7, 11]


def test_predict_path_isolates_sample_that_fails_in_graph(tmp_path):
    graph = """(float[N, 1] input) => (float[N, 1] logits) <float[3] table = {10, 20, 30}> {
        indices = Cast<to = 7>(input)
        logits = Gather(table, indices)
    }"""
    data = Predictor(write_sum_regressor(tmp_path / "a.onnx")).metadata.data | {"features": ["a"], "shape": [1]}
    predictor, errors = Predictor(write_onnx_file(tmp_path / "a.onnx", graph, data)), []
    (path := tmp_path / "a.csv").write_text("a\n0\n7\n2\n")
    assert [prediction.label for prediction in predictor.predict_path(path, errors.append)] == [10, 30]
    assert len(errors) == 1 and "row 3" in str(errors[0])


def test_predict_frames_names_bad_frame_and_predicts_others(tmp_path):
    frames = {"first": Image.new("RGB", (9, 9), "red"), "empty": np.zeros((0, 0, 3), np.uint8)}
    frames["last"] = np.full((9, 9, 3), [0, 0, 255], np.uint8)
    predictor, errors = Predictor(write_color_classifier(tmp_path / "a.onnx")), []
    predictions = predictor.predict_frames(frames.items(), errors.append)
    assert [(prediction.name, prediction.label) for prediction in predictions] == [("first", "red"), ("last", "blue")]
    assert [str(error).partition(":")[0] for error in errors] == ["empty"]


@pytest.mark.parametrize("threads", [1, 2], ids=["serial", "pipelined"])
def test_predict_path_yields_directory_in_order_and_reports_bad_file(tmp_path, threads):
    (directory := tmp_path / "images").mkdir()
    colors, errors = ["red", "green", "blue"] * 12, []  # more than two batches
    for index, color in enumerate(colors):
        Image.new("RGB", (9, 9), color).save(directory / f"{index:02}.png")
    (directory / "20-empty.png").touch()
    predictor = Predictor(write_color_classifier(tmp_path / "a.onnx"), threads=threads)
    assert [prediction.label for prediction in predictor.predict_path(directory, errors.append)] == colors
    assert len(errors) == 1 and "20-empty.png" in str(errors[0])
