import pytest

from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.task import parse_task

TWO_CLASSES = {"classes": ["a", "b"]}
TABLE = {"kind": "table", "features": ["x", "y"], **TWO_CLASSES}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"kind": "image", "shape": [3, 28, 28], **TWO_CLASSES}, ("classification", (3, 28, 28), "float32", 2)),
        (TABLE | {"categories": {"x": [1, 2, 3]}}, ("classification", (4,), "float32", 2)),
        (
            {"kind": "series", "shape": [2, 9], "targets": ["t"], "ranges": {"t": [0, 1]}},
            ("regression", (2, 9), "float32", 1),
        ),
        ({"kind": "text", **TWO_CLASSES}, ("classification", (64,), "int64", 2)),
        ({"kind": "text", "vocabulary": ["a", "b", "it's"]}, ("next_word", (16,), "int64", 3)),
    ],
)
def test_data_config_derives_task_type_and_shapes(table, expected):
    config = DataConfig(**table)
    assert (config.get_task_type().name, config.input_shape, config.input_dtype, config.output_size) == expected
    assert DataConfig(**config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"kind": "image", **TWO_CLASSES}, "needs shape = [channels, height, width]"),
        ({"kind": "image", "shape": [28, 28, 3], **TWO_CLASSES}, "1 (grayscale) or 3 (color) channels, not 28"),
        ({"kind": "image", "shape": [3, 4000, 4000], **TWO_CLASSES}, "exceeds the limit"),
        ({"kind": "series", "shape": [2, 9], "features": ["x"], **TWO_CLASSES}, "1 columns, but shape has 2 channels"),
        ({"kind": "table", **TWO_CLASSES}, "a table needs features"),
        ({"kind": "text"}, "exactly one of classes"),
        ({"kind": "text", "vocabulary": ["ice cream"]}, "'ice cream' is not one word"),
        (TABLE | {"classes": ["Cat", "cat "]}, "'Cat' and 'cat ' are the same name"),
        (TABLE | {"label": "Y"}, "'y' and 'Y' are the same name"),
        (TABLE | {"categories": {"xx": ["a"]}}, "'xx' is not in features, did you mean 'x'?"),
        (TABLE | {"kind": "tabel"}, "data.kind: 'tabel' is not a known modality, did you mean 'table'?"),
        (TABLE | {"task_type": "regresion"}, "data.task_type: 'regresion' is not a known task type, did you"),
        (TABLE | {"task_type": "regression"}, "task_type 'regression' requires targets, not classes"),
        (TABLE | {"targets": ["t"]}, "exactly one of classes"),
        (TABLE | {"stride": 3}, "stride is for kind series"),
        (TABLE | {"shape": [5]}, "a table needs no shape"),
        (TABLE | {"featurs": []}, "did you mean 'features'?"),
        (TABLE | {"classes": [], "targets": ["t"], "ranges": {"t": [1, 1]}}, "low below high"),
    ],
)
def test_data_config_error_names_invalid_key(table, expected):
    with pytest.raises(FedbnError) as error_info:
        parse_task({"data": table, "model": {"name": "custom"}})
    assert expected in str(error_info.value)


def test_data_config_serializes_task_type_only_when_set():
    assert "task_type" not in DataConfig(**TABLE).model_dump(mode="json")
    assert DataConfig(**TABLE, task_type="classification").model_dump(mode="json")["task_type"] == "classification"
