"""Test-time adaptation on scikit-learn's digits, through `Predictor`."""

import numpy as np
import pytest

from export import Predictor
from tests.support.exports import apply_fog, get_correct_mask, get_digit_classifier, load_digit_splits, run_pytorch

_, IMAGES, LABELS = load_digit_splits()


@pytest.mark.parametrize(
    "apply_shift",
    [apply_fog, lambda images: 0.1 * images + 200, lambda images: 0.2 * images],
    ids=["fog", "heavy-fog", "low-brightness"],
)
def test_adapter_recovers_accuracy_reports_drift_and_reverts_after_shift(frozen_file, online_file, apply_shift):
    frozen, online = Predictor(frozen_file), Predictor(online_file)
    shifted_images = apply_shift(IMAGES)
    assert get_correct_mask(frozen, shifted_images, LABELS).mean() < 0.6
    assert get_correct_mask(online, IMAGES[:200], LABELS[:200]).mean() > 0.95
    baseline_drift = online.drift
    # The oracle normalizes with the statistics of the entire shifted stream.
    oracle_mask = run_pytorch(get_digit_classifier().train(), shifted_images).argmax(1) == LABELS
    assert get_correct_mask(online, shifted_images, LABELS)[150:].mean() > oracle_mask[150:].mean() - 0.03
    assert online.drift > 3 * baseline_drift > 0
    assert get_correct_mask(online, IMAGES, LABELS)[150:].mean() > 0.95


@pytest.mark.parametrize(
    "indices",
    [np.argsort(LABELS, kind="stable"), *(np.resize(np.flatnonzero(digit == LABELS), 1500) for digit in (0, 1, 8))],
)
def test_adapter_preserves_accuracy_when_stream_has_single_class_sequences(frozen_file, online_file, indices):
    indices = np.r_[indices, np.arange(100)]
    frozen_accuracy, online_accuracy = (
        get_correct_mask(Predictor(path), IMAGES[indices], LABELS[indices]).mean()
        for path in (frozen_file, online_file)
    )
    assert online_accuracy >= frozen_accuracy - 0.01


def test_adapter_output_is_independent_of_batching(online_file):
    stream = apply_fog(IMAGES[:300])
    expected = Predictor(online_file).logits(stream)
    predictor = Predictor(online_file)
    actual = np.concatenate([predictor.logits(batch) for batch in np.split(stream, [1, 2, 9, 50, 51, 200])])
    np.testing.assert_allclose(actual, expected, atol=2e-3)
