import numpy as np

from fedbn.methods.ridge_head import cross_validate_ridge, find_ridge_head
from fedbn.tensors import TensorInfo

HEAD = find_ridge_head(
    [TensorInfo("weight", (4, 6), "float32", "weight", True), TensorInfo("bias", (4,), "float32", "weight", True)], 4
)
RNG = np.random.default_rng(0)
CLASSES = np.sort(RNG.integers(3, size=90))  # class 3 has no samples
FEATURES = (5 + RNG.normal(size=(90, 6)) + 2 * np.eye(6)[CLASSES]).astype(np.float32)


def test_solution_from_client_moments_matches_least_squares_on_pooled_samples():
    parts = np.split(np.arange(90), [10, 55])
    moments = [HEAD.compute_moments([(FEATURES[part], CLASSES[part])]) for part in parts]
    means = {
        name: np.average([client_moments[name] for client_moments in moments], 0, list(map(len, parts)))
        for name in moments[0]
    }
    solution = HEAD.solve(means)

    sample_weights = 1 / (1 + (FEATURES.astype(float) ** 2).sum(1))
    sample_weights /= sample_weights.sum()
    mean = sample_weights @ FEATURES
    rows = (FEATURES - mean) * np.sqrt(sample_weights)[:, None]
    penalty_rows = np.sqrt(2 * (rows**2).sum() / 6) * np.eye(6)
    targets = np.vstack([np.eye(3)[CLASSES] * np.sqrt(sample_weights)[:, None], np.zeros((6, 3))])
    expected = np.linalg.lstsq(np.vstack([rows, penalty_rows]), targets)[0].T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(solution["weight"][:3] / np.linalg.norm(solution["weight"][0]), expected, atol=1e-3)
    np.testing.assert_allclose(solution["weight"] @ mean + solution["bias"], [0, 0, 0, -2], atol=1e-3)
    assert not solution["weight"][3].any()


def test_moments_of_one_sample_have_norm_at_most_one():
    for scale in (0, 1e-3, 1, 1e6):
        moments = HEAD.compute_moments([(FEATURES[:1] * scale, CLASSES[:1])])
        assert [array.shape for array in moments.values()] == [tensor.shape for tensor in HEAD.moment_layout]
        assert max(map(np.linalg.norm, moments.values())) <= 1 + 1e-6


def test_solution_is_finite_when_features_are_constant():
    solution = HEAD.solve(HEAD.compute_moments([(np.ones_like(FEATURES), CLASSES)]))
    assert all(np.isfinite(array).all() for array in solution.values())


def test_cross_validation_matches_one_fit_for_each_left_out_sample():
    features, classes = np.hstack([FEATURES, RNG.normal(size=(90, 40))])[::2], CLASSES[::2]
    penalty_rows = np.sqrt(2 * features.var(0).mean() * len(features)) * np.eye(46, 47)
    rows = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
    is_correct = np.zeros(len(rows), bool)
    for index, row in enumerate(rows):
        targets = np.vstack([np.eye(3)[np.delete(classes, index)], np.zeros((46, 3))])
        weights = np.linalg.lstsq(np.vstack([np.delete(rows, index, 0), penalty_rows]), targets)[0]
        is_correct[index] = (row @ weights).argmax() == classes[index]
    expected = np.mean([is_correct[classes == class_index].mean() for class_index in range(3)])
    assert 0.4 < expected < 1
    np.testing.assert_allclose(cross_validate_ridge(features, classes), expected)
