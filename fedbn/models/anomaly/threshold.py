"""Computes the alarm threshold for a false alarm rate, from the scores of held-out normal samples."""

import math
from statistics import NormalDist

import numpy as np

MAX_CONTAMINATION = 0.15
_MIN_OFFSET = 1e-6
_MAX_THRESHOLD = 1e30
_SPREAD_QUANTILE = 0.8
_FENCE_STD_COUNT = 5
_MIN_LOG_STD = 0.03
_PRIOR_SUM_OF_SQUARES = 0.25  # of log scores: a few samples from one session understate the variation of later ones
_MIN_EXPECTED_ALARM_COUNT = 5


def find_contamination(scores: np.ndarray) -> np.ndarray:
    """Return a mask of the `scores` that are far above the others: at most about `MAX_CONTAMINATION` of them.

    The spread is measured above the median only, because the scores of normal data have a long upper tail.
    """
    log_scores = np.log(scores + _get_offset(scores))
    median, upper_quantile = np.quantile(log_scores, [0.5, _SPREAD_QUANTILE])
    robust_std = max((upper_quantile - median) / NormalDist().inv_cdf(_SPREAD_QUANTILE), _MIN_LOG_STD)
    fence = max(median + _FENCE_STD_COUNT * robust_std, np.quantile(log_scores, 1 - MAX_CONTAMINATION, method="lower"))
    return np.asarray(log_scores > fence)


def compute_threshold(scores: np.ndarray, false_alarm_rate: float) -> float:
    """Return the score that a new sample from the distribution of `scores` exceeds with at most `false_alarm_rate`.

    This is the conformal quantile. If `scores` are too few to estimate that, it is raised to the prediction limit of
    a shifted log-normal distribution.
    """
    offset = _get_offset(scores)
    log_scores = np.sort(np.log(scores.astype(np.float64) + offset))
    rank = min(len(scores), math.ceil((len(scores) + 1) * (1 - false_alarm_rate)))
    threshold = log_scores[rank - 1]
    count = len(scores)
    if count * false_alarm_rate < _MIN_EXPECTED_ALARM_COUNT:
        predictive_std = math.sqrt(log_scores.var() * (count + 1) / (count - 1) + _PRIOR_SUM_OF_SQUARES / count)
        threshold = max(threshold, log_scores.mean() + _get_t_quantile(false_alarm_rate, count - 1) * predictive_std)
    # The margin keeps a score equal to the threshold, as in discrete data, below it despite float32 rounding.
    return 1.001 * math.exp(min(threshold, math.log(_MAX_THRESHOLD))) - offset


def _get_offset(scores: np.ndarray) -> float:
    """Return the shift before taking logarithms. Without it, scores near 0 would inflate the estimated spread."""
    return max(float(np.median(scores)) / 2, _MIN_OFFSET)


def _get_t_quantile(tail_probability: float, degrees_of_freedom: float) -> float:
    """Return the upper quantile of Student's t distribution, by inverting the Peizer-Pratt approximation."""
    z_score = NormalDist().inv_cdf(1 - tail_probability)
    exponent = z_score**2 * (degrees_of_freedom - 5 / 6) / (degrees_of_freedom - 2 / 3 + 0.1 / degrees_of_freedom) ** 2
    return math.sqrt(degrees_of_freedom * math.expm1(exponent))
