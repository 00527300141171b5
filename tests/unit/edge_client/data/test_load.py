import pickle
import subprocess
import sys

import numpy as np
import pytest

from edge_client.data.datasets import DatasetSplits, get_sample_name
from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from tests.support.data_loading import ONE_FEATURE_TABLE, read_all_arrays, write_one_feature_csv

STREAMING_SCRIPT = """
import sys, numpy as np
from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
get_peak_mib = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
config = DataConfig(kind="series", shape=[1, 16384], classes=["a", "b"])
before = get_peak_mib()
train = load_data(config, sys.argv[1]).train
total = sum(train.get_batch(batch)[0].sum(dtype=float) for batch in np.arange(len(train)).reshape(-1, 32))
print(int(total), get_peak_mib() - before, *sorted({"torch", "pandas"} & set(sys.modules)))
"""


def test_load_data_keeps_test_labels_when_training_split_is_unlabeled(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=[[1], [2]], x_test=[[3]], y_test=[True])
    splits = load_data(DataConfig(**ONE_FEATURE_TABLE, first_class_index=0), tmp_path / "a.npz")
    assert not splits.train.is_labeled and len(splits.train) == 2
    assert read_all_arrays(splits.test)[1].tolist() == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_load_data_streams_large_file_with_bounded_memory(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x_train=np.broadcast_to(np.float32(1), (2048, 1, 16384)))
    total, growth_mib, *large_imports = subprocess.check_output(
        [sys.executable, "-c", STREAMING_SCRIPT, tmp_path / "a.npz"]
    ).split()
    assert int(total) == 2048 * 16384 and int(growth_mib) < 24 and not large_imports


def test_fingerprint_depends_only_on_inputs_and_labels(tmp_path):
    def load_rows(name, rows):
        return load_data(DataConfig(**ONE_FEATURE_TABLE), write_one_feature_csv(tmp_path / name, rows), tmp_path / "c")

    rows = [(x, "rare") for x in range(60)]
    splits = load_rows("a.csv", rows)
    assert splits.fingerprint == load_rows("b.csv", rows[::-1]).fingerprint
    assert splits.fingerprint == DatasetSplits(splits.train, splits.test).fingerprint
    for changed_row in [(0, "common"), (0.5, "rare")]:
        changed = load_rows("a.csv", [changed_row, *rows[1:]])
        assert changed.fingerprint != splits.fingerprint
        assert len(np.setdiff1d(changed.sample_digests, splits.sample_digests)) == 1


def test_sample_name_is_file_and_row(tmp_path):
    file = write_one_feature_csv(tmp_path / "a.csv", [(x + 2, "rare") for x in range(60)])
    test = load_data(DataConfig(**ONE_FEATURE_TABLE), tmp_path).test
    expected = [f"{file}, row {x:.0f}" for x in read_all_arrays(test)[0][:, 0]]
    assert [get_sample_name(test, index) for index in range(len(test))] == expected
    assert get_sample_name(pickle.loads(pickle.dumps(test)), 0).startswith("item ")
