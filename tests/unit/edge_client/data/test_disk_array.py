import pickle

import numpy as np

from edge_client.data import disk_array
from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from tests.support.data_loading import ONE_FEATURE_TABLE, load_training_arrays, write_one_feature_csv


def test_disk_array_is_readable_after_cache_replacement_and_pickling(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_array, "MAX_IN_MEMORY_BYTES", 0)
    file = write_one_feature_csv(tmp_path / "a.csv", [(1, "rare"), (2, "common"), (3, "rare")])
    splits = load_data(DataConfig(**ONE_FEATURE_TABLE), file, tmp_path / "cache_dir")
    load_training_arrays(ONE_FEATURE_TABLE, write_one_feature_csv(file, [(9, "common")]), tmp_path / "cache_dir")
    for dataset in (splits.train, pickle.loads(pickle.dumps(splits)).train):
        assert [array.tolist() for array in dataset.get_batch(np.array([2, 1, 2]))] == [[[3], [2], [3]], [1, 0, 1]]
