import os

import numpy as np
import pytest
from scipy import stats

from fedbn.privacy.mechanisms import SampledGaussian


@pytest.fixture
def seeded_urandom(monkeypatch):
    monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)


def test_noise_is_gaussian_with_noise_multiplier_as_std(seeded_urandom):
    noise = SampledGaussian(0.5, 1.7).compute_noisy_sum(None, 0, 200_000)
    assert stats.kstest(noise, stats.norm(scale=1.7).cdf).pvalue > 0.01


def test_batch_size_is_binomial_and_each_sample_is_equally_likely(seeded_urandom):
    identity = np.eye(50)
    batches = np.array([SampledGaussian(0.2, 0).compute_noisy_sum(identity.__getitem__, 50, 50) for _ in range(1000)])
    assert batches.mean(0) == pytest.approx(np.full(50, 0.2), abs=0.05)
    assert batches.sum(1).var() == pytest.approx(50 * 0.2 * 0.8, rel=0.15)


def test_vectors_are_clipped_and_non_finite_ones_count_as_zero():
    vectors = np.array([[0.3, 0], [30, 40], [np.nan, 1], [np.inf, 1], [0, 3e38]], np.float32)
    total = SampledGaussian(1, 0).compute_noisy_sum(vectors.__getitem__, len(vectors), 2)
    assert total == pytest.approx([0.3 + 0.6, 0.8 + 1])
