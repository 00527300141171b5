import numpy as np
import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from tests.support.data_loading import write_file

TABLE = {"kind": "table", "features": ["ward", "temp"], "categories": {"ward": ["a", "b"]}, "targets": ["price"]}
SERIES = {"kind": "series", "shape": [1, 4], "features": ["temp"], "targets": ["price"]}


@pytest.mark.parametrize(
    ("table", "last_rows", "expected"),
    [
        (TABLE, "b,65535,1\n", ["'temp' (1): a.csv, row 402"]),
        (TABLE, "a,-9999,1\n" * 3, ["'temp' (3): a.csv, row 402; row 403; row 404"]),
        (TABLE, "a,60,1e9\na,,1\n", ["'price' (1): a.csv, row 402"]),
        (SERIES, "a,65535,1\n" + "a,60,1\n" * 3, ["'temp' (1): a.csv, rows 402-405"]),
        (TABLE, "b,66,4\n", []),
    ],
)
def test_extreme_values_are_counted_in_log(tmp_path, monkeypatch, caplog, table, last_rows, expected):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"a,{60 + temp},{price}\n" for temp, price in np.random.default_rng(0).normal(size=(400, 2)))
    write_file(tmp_path / "a.csv", "ward,temp,price\n" + rows + last_rows)
    load_data(DataConfig(**table), "a.csv")
    assert [message.split("extreme values in ")[1] for message in caplog.messages if "extreme" in message] == expected
