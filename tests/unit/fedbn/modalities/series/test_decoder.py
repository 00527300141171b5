"""Each value in these recordings is its row index, so a window identifies its source rows."""

import numpy as np
import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder, read_all_arrays, write_file

SERIES = {"kind": "series", "shape": [1, 4], "features": ["g"], "classes": ["ok", "worn"]}


def write_recording(path, cells, header="g,label"):
    return write_file(path, "\n".join([header, *(f"{row},{cell}" for row, cell in enumerate(cells))]))


def test_windows_do_not_span_labels_and_trailing_rows_are_reported(tmp_path, caplog):
    inputs, labels = load_training_arrays(
        SERIES, write_recording(tmp_path / "a.csv", ["ok"] * 6 + ["worn", "Worn "] * 2)
    )
    assert inputs.tolist() == [[[0, 1, 2, 3]], [[6, 7, 8, 9]]] and labels.tolist() == [0, 1]
    assert f"do not fill a window of 4 rows were skipped (1): {tmp_path}/a.csv, rows 6-7" in caplog.text


def test_windows_do_not_span_recordings_or_splits(tmp_path):
    cells = ["ok,a,train"] * 5 + ["ok,b,train"] * 5 + ["ok,b,test"] * 5
    splits = load_data(DataConfig(**SERIES), write_recording(tmp_path / "a.csv", cells, "g,label,recording,split"))
    assert read_all_arrays(splits.train)[0][:, 0, 0].tolist() == [0, 5]
    assert read_all_arrays(splits.test)[0][:, 0, 0].tolist() == [10]


@pytest.mark.parametrize("stride", [None, 1, 3, 4, 7])
def test_split_uses_last_windows_and_does_not_overlap_training(tmp_path, stride):
    splits = load_data(
        DataConfig(**SERIES, stride=stride), write_recording(tmp_path / "a.csv", ["ok"] * 300 + ["worn"] * 300)
    )
    (train, train_labels), (test, test_labels) = read_all_arrays(splits.train), read_all_arrays(splits.test)
    for label in (0, 1):
        assert train[train_labels == label].max() < test[test_labels == label].min()
    assert 0.18 < len(test) / (len(train) + len(test)) < 0.22


def test_decoder_orders_channels_by_task_and_labels_by_directory(tmp_path):
    file = write_file(tmp_path / "worn" / "a.csv", "y;time;x\n0,5;0;1\n1,5;1;2\n")
    table = SERIES | {"shape": [2, 2], "features": ["x", "y"]}
    inputs, labels = load_training_arrays(table, tmp_path)
    assert inputs.tolist() == [[[1, 2], [0.5, 1.5]]] and labels.tolist() == [1]
    ((location, window),) = make_decoder(table).read_path(file)
    assert location == f"{file}, rows 2-3" and window.tolist() == inputs[0].tolist()


def test_decoder_parses_decimal_commas_when_file_has_one_column(tmp_path):
    inputs, _ = load_training_arrays(SERIES, write_file(tmp_path / "a.csv", "g\n1,250\n0,5\n-2\n3,25\n"))
    assert inputs.tolist() == [[[1.25, 0.5, -2, 3.25]]]


def test_window_has_regression_target_of_last_row(tmp_path):
    table = SERIES | {"classes": [], "targets": ["wear"]}
    assert load_training_arrays(table, write_recording(tmp_path / "a.csv", range(10, 18), "g,wear"))[1].tolist() == [
        [13],
        [17],
    ]


def test_decoder_error_names_location_and_cause(tmp_path):
    file = tmp_path / "a.csv"
    assert "row 3: the label 'ok.'" in get_load_error(SERIES, write_recording(file, ["ok", "ok.", *["ok"] * 8]))
    assert "row 3, column 'g': '' is a missing value" in get_load_error(
        SERIES, write_file(file, "g,label\n1,ok\n,ok\n")
    )
    assert "do not fill a window" in get_load_error(SERIES, write_recording(file, ["ok"] * 3))
    assert "must name its channels" in get_load_error(SERIES | {"features": []}, file)
    np.savez(tmp_path / "a.npz", x_train=np.zeros((2, 4, 1)))
    assert "is float64[4, 1], but the task takes numbers of shape [1, 4]" in get_load_error(SERIES, tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", x_train=[[0, 0, 0, 0], [0, np.nan, 0, 0]])
    assert "x_train[1] contains NaN" in get_load_error(SERIES, tmp_path / "a.npz")
