import os

import pytest

from edge_client.data import disk_array
from edge_client.data.datasets import get_sample_name
from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from tests.support.data_loading import (
    ONE_FEATURE_TABLE,
    load_training_arrays,
    read_all_arrays,
    write_file,
    write_one_feature_csv,
)


def test_cache_is_reused_and_repeats_warnings(tmp_path, caplog):
    file, cache_dir = write_one_feature_csv(tmp_path / "a.csv", [(1, "rare"), (2, "")]), tmp_path / "cache_dir"
    load_training_arrays(ONE_FEATURE_TABLE, file, cache_dir)
    (inputs_file,) = cache_dir.glob("*/inputs.bin")
    os.utime(inputs_file, (1, 1))
    assert load_training_arrays(ONE_FEATURE_TABLE, file, cache_dir)[0].tolist() == [[1]]
    assert inputs_file.stat().st_mtime == 1
    assert caplog.text.count("without a label were skipped (1)") == 2


def test_cache_entry_is_replaced_when_files_or_config_change(tmp_path):
    directory, cache_dir = tmp_path / "site", tmp_path / "cache_dir"
    file = write_one_feature_csv(directory / "a.csv", [(1, "rare")])
    before = file.stat()
    assert load_training_arrays(ONE_FEATURE_TABLE, directory, cache_dir)[0].tolist() == [[1]]

    while file.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write_one_feature_csv(file, [(2, "rare")]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_training_arrays(ONE_FEATURE_TABLE, directory, cache_dir)[0].tolist() == [[2]]

    write_one_feature_csv(directory / "b.csv", [(3, "rare")])
    assert load_training_arrays(ONE_FEATURE_TABLE, directory, cache_dir)[0].tolist() == [[2], [3]]
    file.unlink()
    assert load_training_arrays(ONE_FEATURE_TABLE, directory, cache_dir)[1].tolist() == [1]
    assert load_training_arrays(ONE_FEATURE_TABLE | {"classes": ["rare", "common"]}, directory, cache_dir)[
        1
    ].tolist() == [0]
    assert len(list(cache_dir.glob("data-*"))) == 1


@pytest.mark.parametrize("name", ["inputs.bin", "targets.bin", "manifest.json"])
def test_cache_is_rebuilt_when_file_is_zero_filled(tmp_path, name):
    file, cache_dir = write_one_feature_csv(tmp_path / "a.csv", [(7, "rare")]), tmp_path / "cache_dir"
    load_training_arrays(ONE_FEATURE_TABLE, file, cache_dir)
    (corrupt_file,) = cache_dir.glob(f"*/{name}")
    corrupt_file.write_bytes(bytes(corrupt_file.stat().st_size))
    assert [array.tolist() for array in load_training_arrays(ONE_FEATURE_TABLE, file, cache_dir)] == [[[7]], [1]]


def test_cache_keeps_only_latest_path_and_evicted_data_stays_readable(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_array, "MAX_IN_MEMORY_BYTES", 0)
    cache_dir, config = tmp_path / "cache_dir", DataConfig(**ONE_FEATURE_TABLE)
    other_file = write_file(cache_dir / "features" / "a.bin", "")
    files = [write_one_feature_csv(tmp_path / f"{index}.csv", [(index, "rare")]) for index in range(10)]
    datasets = [load_data(config, file, cache_dir).train for file in files]
    assert len(list(cache_dir.glob("data-*"))) == 1 and other_file.exists()
    assert [read_all_arrays(dataset)[0].item() for dataset in datasets] == list(range(10))
    assert get_sample_name(datasets[0], 0) == f"{files[0]}, row 2"


def test_cache_entry_survives_failed_load_of_another_path(tmp_path):
    cache_dir = tmp_path / "cache_dir"
    load_training_arrays(ONE_FEATURE_TABLE, write_one_feature_csv(tmp_path / "a.csv", [(1, "rare")]), cache_dir)
    with pytest.raises(FedbnError):
        load_training_arrays(ONE_FEATURE_TABLE, write_file(tmp_path / "b.csv", "y\n"), cache_dir)
    assert len(list(cache_dir.glob("*/inputs.bin"))) == 1
