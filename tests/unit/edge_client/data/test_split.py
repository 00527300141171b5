import random

import pytest

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from tests.support.data_loading import ONE_FEATURE_TABLE, read_all_arrays, write_one_feature_csv


def load_split_values(path, rows, **overrides):
    splits = load_data(DataConfig(**ONE_FEATURE_TABLE, **overrides), write_one_feature_csv(path, rows))
    return [
        sorted(read_all_arrays(dataset)[0][:, 0].tolist()) if dataset else [] for dataset in (splits.train, splits.test)
    ]


def test_split_is_stratified_and_independent_of_row_order(tmp_path):
    rows = [(x, "rare" if x < 10 else "common") for x in range(100)]
    train, test = load_split_values(tmp_path / "a.csv", rows)
    assert sorted(train + test) == list(range(100))
    assert len(test) == 20 and sum(x < 10 for x in test) == 2
    assert load_split_values(tmp_path / "b.csv", random.Random(0).sample(rows, 100)) == [train, test]


def test_split_keeps_duplicates_together(tmp_path):
    train, test = load_split_values(tmp_path / "a.csv", [(x % 70, "common") for x in range(100)])
    assert len(test) >= 18 and not set(train) & set(test)


def test_split_keeps_every_value_in_training_when_most_rows_are_duplicates(tmp_path):
    train, test = load_split_values(tmp_path / "a.csv", [(x % 8, "common") for x in range(160)])
    assert set(train) == set(range(8)) and len(test) == 32


@pytest.mark.parametrize(("row_count", "overrides"), [(33, {}), (5, {}), (1, {}), (100, {"test_fraction": 0})])
def test_split_has_no_test_samples_when_dataset_is_small_or_fraction_is_zero(tmp_path, row_count, overrides):
    assert load_split_values(tmp_path / "a.csv", [(x, "rare") for x in range(row_count)], **overrides) == [
        list(range(row_count)),
        [],
    ]
