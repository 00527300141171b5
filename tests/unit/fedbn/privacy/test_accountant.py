import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from fedbn.privacy.accountant import calibrate_mechanism, compute_epsilon
from fedbn.privacy.mechanisms import SampledGaussian


def integrate_renyi_epsilon(composition, delta):
    """Return epsilon from a numerical integral of the Rényi divergence, converted as in Balle et al. 2020."""
    orders = np.arange(1.1, 40, 0.1)[:, None]
    divergences = 0
    for mechanism, step_count in composition:
        rate, std = mechanism.sampling_rate, mechanism.noise_multiplier
        x, dx = np.linspace(-12 * std, 40 + 12 * std, 2000, retstep=True)
        log_ratio = np.logaddexp(np.log1p(-rate), np.log(rate) + (2 * x - 1) / (2 * std**2))
        log_moments = special.logsumexp(stats.norm.logpdf(x, scale=std) + orders * log_ratio, 1, dx, keepdims=True)
        divergences += step_count * log_moments / (orders - 1)
    return np.min(divergences + np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1))


@pytest.mark.parametrize(
    "composition",
    [
        [(SampledGaussian(0.1, 1.3), 300)],
        [(SampledGaussian(0.01, 1.1), 6000)],
        [(SampledGaussian(0.3, 9.0), 120)],
        [(SampledGaussian(0.3, 2.2), 60), (SampledGaussian(0.1, 1.0), 100), (SampledGaussian(0.3, 2.2), 60)],
    ],
)
def test_epsilon_agrees_with_numerical_integration(composition):
    assert compute_epsilon(composition, 1e-5) == pytest.approx(integrate_renyi_epsilon(composition, 1e-5), rel=0.01)


def test_epsilon_bounds_the_exact_value_without_sampling():
    mu = math.sqrt(100) / 6

    def compute_delta(epsilon):
        return stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)

    exact = optimize.brentq(lambda epsilon: compute_delta(epsilon) - 1e-5, 0, 50)
    assert exact < compute_epsilon([(SampledGaussian(1, 6), 100)], 1e-5) < 1.1 * exact


@pytest.mark.parametrize("epsilon", [0.1, 8, 1000])
def test_calibration_spends_almost_all_of_epsilon(epsilon):
    mechanism = calibrate_mechanism(0.1, 300, epsilon, 1e-5, [])
    assert 0.98 * epsilon < compute_epsilon([(mechanism, 300)], 1e-5) <= epsilon


def test_calibration_fails_if_previous_steps_exceed_epsilon():
    assert calibrate_mechanism(0.1, 10, 2, 1e-5, [(SampledGaussian(0.1, 1.3), 300)]) is None
