"""Labels under another name, and labels that can be counted from 1."""

import numpy as np
import pytest

from tests.support.data_loading import get_load_error, load_training_arrays, write_file

TABLE = {"kind": "table", "features": ["x"], "classes": ["ok", "worn", "broken"]}
REGRESSION = {"kind": "table", "features": ["x"], "targets": ["price"]}
SERIES = TABLE | {"kind": "series", "shape": [1, 2]}
TEXT = {"kind": "text", "text": "x", "classes": TABLE["classes"]}


def write_column(path, name, cells):
    return write_file(path, f"x,{name}\n" + "".join(f"{index},{cell}\n" for index, cell in enumerate(cells)))


@pytest.mark.parametrize(
    ("table", "column", "cells"),
    [
        (TABLE, "state", ["ok", "worn", "ok", "broken"]),
        (TABLE, "state", ["OK"] * 4),
        (TABLE, "code", [0, 1, 1, 0]),
        (TABLE, "Zustand", ["gut", "gut", "kaputt", "gut"]),
        (TABLE, "Class", [2] * 4),
        (SERIES, "activity", ["ok"] * 2 + ["worn"] * 2),
        (TEXT, "sentiment", ["ok", "worn"]),
        (REGRESSION, "cost", [3.5, 1.2, 8]),
    ],
)
def test_renamed_target_column_is_rejected(tmp_path, table, column, cells):
    message = get_load_error(table, write_column(tmp_path / "a.csv", column, cells))
    assert "a.csv has no column" in message and f"the column {column!r} appears to contain" in message


def test_renamed_column_in_one_of_several_files_is_rejected(tmp_path):
    write_column(tmp_path / "a.csv", "label", ["ok", "worn"])
    write_column(tmp_path / "b.csv", "state", ["ok", "worn"])
    assert "b.csv has no column 'label'" in get_load_error(TABLE, tmp_path)


def test_renamed_npz_labels_are_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=[[1]], labels=[0])
    assert "has no array y_train, but it has 'labels'" in get_load_error(TABLE, tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("table", "column", "cells"),
    [
        (TABLE, "time", [0.1, 0.2, 0.3, 0.4]),
        (TABLE, "site", ["north"] * 4),
        (TABLE, "state,label", ["ok,", "worn,"]),
        (REGRESSION, "id", [1, 2, 3]),
    ],
)
def test_file_with_unrelated_column_is_unlabeled(tmp_path, table, column, cells):
    assert load_training_arrays(table, write_column(tmp_path / "a.csv", column, cells))[1] is None


def test_class_directory_supplies_label_despite_other_columns(tmp_path):
    write_column(tmp_path / "worn" / "a.csv", "gear", [0, 1, 1, 0])
    assert load_training_arrays(TABLE, tmp_path)[1].tolist() == [1] * 4


@pytest.mark.parametrize("source", ["a.csv", "a.npz", "directories"])
def test_indices_without_zero_require_first_class_index(tmp_path, source):
    write_column(tmp_path / "a.csv", "label", [1, 2])
    np.savez(tmp_path / "a.npz", x_train=[[0], [1]], y_train=[1.0, 2.0])
    for label in "12":
        write_file(tmp_path / "directories" / label / "a.csv", "x\n0\n")
    assert "counted from 1" in get_load_error(TABLE, tmp_path / source)
    assert load_training_arrays(TABLE | {"first_class_index": 1}, tmp_path / source)[1].tolist() == [0, 1]
    assert load_training_arrays(TABLE | {"first_class_index": 0}, tmp_path / source)[1].tolist() == [1, 2]


def test_index_equal_to_class_count_suggests_first_class_index(tmp_path):
    assert "set first_class_index = 1" in get_load_error(TABLE, write_column(tmp_path / "a.csv", "label", [1, 2, 3]))
