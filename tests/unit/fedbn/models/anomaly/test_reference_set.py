import numpy as np
import torch
from scipy.spatial.distance import cdist

from fedbn.models.anomaly.features import FeatureExtractor
from fedbn.models.anomaly.reference_set import ReferenceSet


def fit_references(features, **attributes):
    extractor = FeatureExtractor()
    vars(extractor).update(feature_count=features.shape[2], **attributes)
    references = ReferenceSet(extractor)
    references.fit(features.astype(np.float32))
    return references


def test_distance_matches_scipy_and_no_centroid_is_a_sample():
    features = np.random.default_rng(0).standard_t(2, (200, 1, 5))
    references = fit_references(features)
    z_scores = references.standardize(torch.tensor(features).float())
    expected = cdist(z_scores[:, 0], references.centroids, "sqeuclidean").min(1) / 5
    np.testing.assert_allclose(references(z_scores)[:, 0], expected, atol=1e-4)
    assert expected.min() > 1e-4


def test_drifting_level_gets_a_larger_scale_than_a_stationary_one():
    features = np.c_[np.linspace(-1.7, 1.7, 200), np.random.default_rng(0).normal(size=200)][:, None]
    features = np.pad(features, ((0, 0), (0, 0), (0, 2)), constant_values=np.log(1e-3))
    drifting_std, stationary_std, _, _ = fit_references(features, level_count=2).std
    assert drifting_std > 10 and 0.8 < stationary_std < 1.2


def test_whitening_decorrelates_features():
    features = np.random.default_rng(0).normal(size=(10, 100, 2)) @ [[1, 0.6], [0, 0.8]]
    z_scores = fit_references(features, is_whitened=True).standardize(torch.tensor(features).float())
    assert abs(np.corrcoef(z_scores.flatten(0, 1).T)[0, 1]) < 0.1
