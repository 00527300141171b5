"""Converts between steps of `SampledGaussian` and (epsilon, delta), with Rényi accounting (Mironov et al. 2019).

The numerical accountant of the same library is tighter, but it needs seconds for each call and fails for large totals.
"""

import math
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from fedbn.privacy.mechanisms import SampledGaussian

Steps = tuple[SampledGaussian, int]
"""A mechanism, and the number of times that it is applied."""

_RENYI_ORDERS = (*(1 + index / 4 for index in range(1, 20)), *range(6, 16), 16, 20, 24, 32, 48, 64, 96, 128, 192, 256)
_MIN_NOISE_MULTIPLIER, _MAX_NOISE_MULTIPLIER = 0.1, 1e6
_CALIBRATION_RATIO = 1.001


def compute_epsilon(composition: Iterable[Steps], delta: float) -> float:
    """Return an upper bound on the epsilon of `composition` at `delta`, for adding or removing one sample."""
    step_counts: Counter[SampledGaussian] = Counter()
    for mechanism, step_count in composition:
        step_counts[mechanism] += step_count
    return _compute_epsilon(tuple(step_counts.items()), delta) if step_counts else 0.0


def calibrate_mechanism(
    sampling_rate: float, step_count: int, epsilon: float, delta: float, previous: list[Steps]
) -> SampledGaussian | None:
    """Return the mechanism with the least noise whose `step_count` steps, composed with `previous`, satisfy `epsilon`.

    Returns None if there is none.
    """

    def is_within_budget(noise_multiplier: float) -> bool:
        steps = SampledGaussian(sampling_rate, noise_multiplier), step_count
        return compute_epsilon([*previous, steps], delta) <= epsilon

    low, high = _MIN_NOISE_MULTIPLIER, _MAX_NOISE_MULTIPLIER
    while high / low > _CALIBRATION_RATIO:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_within_budget(middle) else (middle, high)
    return SampledGaussian(sampling_rate, high) if is_within_budget(high) else None


@lru_cache(maxsize=256)
def _compute_epsilon(composition: tuple[Steps, ...], delta: float) -> float:
    from prv_accountant import PoissonSubsampledGaussianMechanism  # imports SciPy
    from prv_accountant.other_accountants import RDP

    variables = [
        PoissonSubsampledGaussianMechanism(mechanism.sampling_rate, mechanism.noise_multiplier)
        for mechanism, _ in composition
    ]
    _, _, upper_bound = RDP(variables, _RENYI_ORDERS).compute_epsilon(delta, [count for _, count in composition])
    return max(float(upper_bound), 0.0)
