"""Helpers for tests that write and load data files. A `table` argument is the [data] table of a task."""

import numpy as np
import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError

ONE_FEATURE_TABLE = {"kind": "table", "features": ["x"], "classes": ["common", "rare"]}


def read_all_arrays(dataset):
    return dataset.get_batch(np.arange(len(dataset)))


def load_training_arrays(table, source, cache_dir=None):
    return read_all_arrays(load_data(DataConfig(**table), source, cache_dir).train)


def make_decoder(table):
    return DataConfig(**table).create_decoder()


def get_load_error(table, source):
    """Return the message of the one-line `FedbnError` that loading `source` must raise."""
    with pytest.raises(FedbnError) as error_info:
        load_data(DataConfig(**table), source)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_one_feature_csv(path, rows):
    """Write (x, label) `rows` as a CSV file for `ONE_FEATURE_TABLE`."""
    return write_file(path, "x,label\n" + "".join(f"{x},{label}\n" for x, label in rows))
