"""Every sample of the recordings here has a unique value, so a shared value is a leak."""

from itertools import combinations

import numpy as np
import pytest

from edge_client.data.load import load_data
from edge_client.data.validation import split_validation
from fedbn_sim.compare.clients import load_clients
from tests.support.audio import AUDIO_TASK, WINDOW_LENGTH, write_sound
from tests.support.data_loading import read_all_arrays


def write_recordings(directory, recording_count, window_count):
    """Write `recording_count` files for each class, and return their length in samples."""
    length = window_count * WINDOW_LENGTH + 700
    for index in range(2 * recording_count):
        path = directory / ("low", "high")[index % 2] / f"{index}.wav"
        write_sound(path, np.arange(index * length, (index + 1) * length, dtype=np.float32), subtype="FLOAT")
    return length


def load_splits(directory, stride=None):
    task = AUDIO_TASK.with_overrides(data={"stride": stride}, train={"validation_fraction": 0.2})
    splits = load_data(task.data, directory)
    return [*split_validation(task, splits.train), splits.test]


def assert_disjoint(datasets, samples_per_unit):
    """Assert that each dataset has both classes, and that no block of `samples_per_unit` values occurs in two."""
    arrays = [read_all_arrays(dataset) for dataset in datasets]
    assert [set(targets) for _, targets in arrays] == [{0, 1}] * len(datasets)
    for first, second in combinations([np.unique(inputs // samples_per_unit) for inputs, _ in arrays], 2):
        assert not np.intersect1d(first, second).size


@pytest.mark.parametrize("stride", [None, 500])
def test_splits_share_no_recording(stride, tmp_path):
    length = write_recordings(tmp_path, 10, 3)
    train, validation, test = load_splits(tmp_path, stride)
    assert_disjoint([train, validation, test], length)
    assert len(test) / (len(train) + len(validation) + len(test)) == 0.2


@pytest.mark.parametrize("stride", [None, 500])
@pytest.mark.parametrize("recording_count", [1, 2])
def test_splits_share_no_sample_when_recordings_are_few(recording_count, stride, tmp_path):
    write_recordings(tmp_path, recording_count, 30)
    train, validation, test = load_splits(tmp_path, stride)
    assert_disjoint([train, validation, test], 1)
    assert len(train) > 3 * len(validation)


@pytest.mark.parametrize("recording_count", [1, 6])
def test_splits_share_no_sample_when_files_are_duplicated(recording_count, tmp_path):
    write_recordings(tmp_path, recording_count, 15)
    for path in list(tmp_path.glob("*/*.wav")):
        path.with_name(f"copy of {path.name}").write_bytes(path.read_bytes())
    assert_disjoint(load_splits(tmp_path), 1)


@pytest.mark.parametrize("train_row_count", [None, 20])
def test_compare_splits_share_no_recording(train_row_count, tmp_path):
    length = write_recordings(tmp_path, 10, 3)
    clients = load_clients(AUDIO_TASK, [tmp_path] * 2, train_row_count=train_row_count, validation_fraction=0.2)
    assert_disjoint(vars(next(iter(clients.values()))).values(), length)
