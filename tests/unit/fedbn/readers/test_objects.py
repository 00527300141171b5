"""In-memory values are read by their own column names."""

from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from tests.support.data_loading import get_load_error, load_training_arrays, make_decoder

TABLE = {"kind": "table", "features": ["temp", "load"], "classes": ["ok", "fault"]}
SERIES = TABLE | {"kind": "series", "shape": [2, 2]}
FRAME = pd.DataFrame({"load": [1.0, 2.0], "label": ["fault", "ok"], "Temp": [60, 70]})


@pytest.mark.parametrize(
    "sample",
    [
        FRAME.iloc[0],
        FRAME.iloc[:1],
        next(FRAME.itertuples()),
        FRAME.to_records()[0],
        namedtuple("Row", "load temp")(1, 60),
        {"load": True, "temp": torch.tensor(60.0, requires_grad=True)},
        pd.Series([60, 1]),
        FRAME.iloc[0][["Temp", "load"]].to_numpy(),
    ],
)
def test_row_is_read_by_column_name(sample):
    assert make_decoder(TABLE).convert_sample(sample).tolist() == [60, 1]


@pytest.mark.parametrize("sample", [pd.Series({"temp": 60, "load": pd.NA}), np.ma.array([60, -999], mask=[0, 1])])
def test_missing_value_becomes_nan(sample):
    np.testing.assert_array_equal(make_decoder(TABLE).convert_sample(sample), [60, np.nan])


@pytest.mark.parametrize("sample", [FRAME, FRAME.to_dict("list"), FRAME.to_records()])
def test_window_is_read_by_channel_name(sample):
    assert make_decoder(SERIES).convert_sample(sample).tolist() == [[60, 70], [1, 2]]


@pytest.mark.parametrize(
    ("table", "sample", "expected"),
    [
        (TABLE, pd.Series({"temp": 1, "speed": 2}), "lacks 'load'"),
        (TABLE, FRAME, "one row at a time"),
        (TABLE, {"temp": 1, "Temp": 2, "load": 3}, "two columns with the same name"),
        (SERIES | {"features": []}, FRAME[["load", "Temp"]], "the task has no features"),
        (SERIES, {"temp": [1, 2], "load": [1]}, "not a rectangular array"),
    ],
)
def test_sample_with_mismatched_columns_is_rejected(table, sample, expected):
    with pytest.raises(FedbnError, match=expected):
        make_decoder(table).convert_sample(sample)


def test_data_frames_load_like_csv_files():
    inputs, labels = load_training_arrays(TABLE, FRAME)
    assert inputs.tolist() == [[60, 1], [70, 2]] and labels.tolist() == [1, 0]
    splits = load_data(DataConfig(**TABLE), (FRAME, FRAME[:1].set_index("label")))
    assert (len(splits.train), len(splits.test)) == (2, 1)


@pytest.mark.parametrize("pair", [(np.eye(2), np.eye(2)), (torch.eye(2), [0, 1]), (FRAME, FRAME["label"])])
def test_inputs_and_targets_are_not_read_as_train_and_test(pair):
    assert "not as (inputs, targets)" in get_load_error(TABLE, pair)
