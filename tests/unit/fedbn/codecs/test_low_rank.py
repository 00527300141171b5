import numpy as np

from fedbn.codecs.low_rank import MAX_RANK, LowRankFactors


def test_factor_product_equals_integer_product_when_rank_and_magnitudes_are_maximal():
    left = np.full((40, MAX_RANK), -128, np.int8)
    right = np.random.default_rng(0).integers(-128, -120, (MAX_RANK, 50))
    actual = LowRankFactors(1.0, left, right.astype(np.int8)).compute_product()
    assert actual.tolist() == (left @ right).reshape(-1).tolist()
