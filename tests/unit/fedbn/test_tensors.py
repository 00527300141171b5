import numpy as np

from fedbn.tensors import TensorInfo, compute_fingerprint, diff_signatures


def test_fingerprint_changes_with_version_and_with_sign_bits():
    weights, negated = {"w": np.zeros(10, np.float32)}, {"w": -np.zeros(10, np.float32)}
    assert len({compute_fingerprint(1, weights), compute_fingerprint(2, weights), compute_fingerprint(1, negated)}) == 3


def test_diff_signatures_describes_each_mismatched_tensor():
    def make_signature(**sizes):
        return [TensorInfo(name, (size,), "float32", "weight") for name, size in sizes.items()]

    assert diff_signatures(make_signature(a=1, b=2, c=3), make_signature(a=1, b=4, d=5)) == [
        "b is float32[2] (weight) in the local model, expected float32[4] (weight)",
        "c exists only in the local model",
        "d is missing from the local model",
    ]
