import tracemalloc
import zipfile

import numpy as np
import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from tests.support.data_loading import ONE_FEATURE_TABLE, get_load_error, load_training_arrays

INPUTS, LABELS = np.arange(100)[:, None], np.arange(100) % 2


@pytest.mark.parametrize(
    ("arrays", "keys", "expected_test_count"),
    [
        ({"x_train": INPUTS, "y_train": LABELS}, {}, 20),
        ({"x": INPUTS, "y": LABELS}, {"test_fraction": 0.5}, 50),
        ({"x_train": INPUTS, "y_train": LABELS, "x_test": INPUTS[:3], "y_test": LABELS[:3]}, {}, 3),
        ({"x_train": INPUTS}, {}, 0),
        ({"x_train": INPUTS, "y_train": LABELS}, {"decoder_version": 1}, 0),
    ],
)
def test_test_fraction_applies_without_x_test(tmp_path, arrays, keys, expected_test_count):
    np.savez(tmp_path / "a.npz", **arrays)
    assert len(load_data(DataConfig(**ONE_FEATURE_TABLE, **keys), tmp_path / "a.npz").test or ()) == expected_test_count


def test_labels_index_class_names_of_file(tmp_path):
    np.savez(tmp_path / "a.npz", x=[[1], [2]], y=[0, 1], classes=["rare", "common"])
    assert load_training_arrays(ONE_FEATURE_TABLE, tmp_path / "a.npz")[1].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("compression", "expected"),
    [(zipfile.ZIP_DEFLATED, "header of 629,145,600 bytes exceeds"), (zipfile.ZIP_BZIP2, "unsupported compression")],
)
def test_oversized_header_is_rejected_without_reading_it(tmp_path, compression, expected):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", compression) as archive:
        archive.writestr("x_train.npy", b"\x93NUMPY\x02\x00" + (600 << 20).to_bytes(4, "little") + b" " * (16 << 20))
    tracemalloc.start()
    try:
        assert expected in get_load_error(ONE_FEATURE_TABLE, tmp_path / "a.npz")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_oversized_row_is_rejected_without_reading_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (1, 1 << 27)})
    assert "cannot be read in blocks" in get_load_error(ONE_FEATURE_TABLE, tmp_path / "a.npz")
