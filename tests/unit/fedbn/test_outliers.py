import numpy as np
import pytest

from fedbn.outliers import find_extreme_values

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("ordinary_values", "extreme_values"),
    [
        (RNG.normal(70, 10, 400), [-9999]),
        (RNG.normal(70, 10, 12), [65535]),
        (RNG.normal(0, 1, 400), [-999] * 60),
        (RNG.normal(0, 1e-6, 400), [3e38, -3e38, 1]),
        (np.r_[np.zeros(390), RNG.uniform(1, 5, 10)], [1e6]),
        (np.r_[RNG.integers(0, 2, 100), np.nan], [9999]),
        (np.r_[np.zeros(200), RNG.normal(230, 1, 200)], []),
        (np.r_[np.zeros(399), 1], []),
        (RNG.exponential(size=5000), []),
        ([np.nan], []),
    ],
)
def test_find_extreme_values_marks_only_extreme_values(ordinary_values, extreme_values):
    mask = find_extreme_values(np.r_[ordinary_values, extreme_values].astype(np.float32))
    assert mask.tolist() == [False] * len(ordinary_values) + [True] * len(extreme_values)
