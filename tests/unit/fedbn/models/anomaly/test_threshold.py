import numpy as np
import pytest
from scipy import stats

from fedbn.models.anomaly.threshold import _get_t_quantile, compute_threshold, find_contamination


@pytest.mark.parametrize("degrees_of_freedom", [2, 3, 9, 100])
@pytest.mark.parametrize("rate", [0.25, 0.01])
def test_t_quantile_matches_scipy(rate, degrees_of_freedom):
    assert _get_t_quantile(rate, degrees_of_freedom) == pytest.approx(stats.t.isf(rate, degrees_of_freedom), rel=0.06)


@pytest.mark.parametrize("distribution", [stats.chi(2), stats.chi(40), stats.lognorm(0.5)])
@pytest.mark.parametrize(("sample_count", "rate"), [(15, 0.01), (60, 0.01), (60, 0.1), (1000, 0.01)])
def test_threshold_keeps_mean_false_alarm_rate_near_or_below_request(distribution, sample_count, rate):
    samples = distribution.rvs((200, sample_count), random_state=0)
    thresholds = [compute_threshold(scores[~find_contamination(scores)], rate) for scores in samples]
    min_rate = rate / 2 if sample_count * rate >= 5 else 0  # with fewer samples, the threshold has a margin
    assert min_rate < distribution.sf(thresholds).mean() < 2 * rate


@pytest.mark.parametrize("score", [0.0, 3.0])
def test_threshold_exceeds_constant_scores(score):
    assert score < compute_threshold(np.full(20, score), 0.01) < 1.5 * score + 0.01


@pytest.mark.parametrize(("outlier_count", "expected_count"), [(0, 0), (5, 5), (18, 15)])
def test_find_contamination_marks_a_bounded_fraction(outlier_count, expected_count):
    scores = stats.chi(40).rvs(100, random_state=0)
    scores[:outlier_count] *= 10
    is_outlier = find_contamination(scores)
    assert is_outlier.sum() == is_outlier[:outlier_count].sum() == expected_count
