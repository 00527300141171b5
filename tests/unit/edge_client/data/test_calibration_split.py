import numpy as np
import pytest

from edge_client.data.calibration_split import select_calibration_indices
from edge_client.data.datasets import ArrayDataset
from fedbn.config.data import DataConfig
from fedbn.errors import DataError


def split_windows(window_count, stride):
    config = DataConfig(kind="series", shape=[1, 16], stride=stride, task_type="anomaly_detection")
    return select_calibration_indices(config, ArrayDataset(np.zeros((window_count, 1, 16))), None)


@pytest.mark.parametrize(("window_count", "stride"), [(8, 16), (100, 4), (3000, 1), (500, 5)])
def test_calibration_windows_share_no_reading_with_fitted_windows(window_count, stride):
    fit, calibration = split_windows(window_count, stride)
    assert np.abs(fit[:, None] - calibration).min() * stride >= 16
    assert 0.2 < len(calibration) / window_count < 0.4


def test_both_parts_cover_each_long_operating_state():
    for indices in split_windows(300, 16):
        assert set(indices // 50) == set(range(6))


def test_split_rejects_too_few_samples():
    with pytest.raises(DataError, match="this device has 4 and 3: add data"):
        split_windows(7, 16)
