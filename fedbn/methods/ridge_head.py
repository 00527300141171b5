"""Initializes a linear classification head by ridge regression, from moments that are sums over samples.

This follows Fed3R (Fanì et al. 2024). The mean of the clients' moments equals the moments of their pooled data, so the
solution does not depend on how the classes are distributed among the clients. Does not import torch.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fedbn.tensors import Signature, TensorInfo, Tensors

INPUT_MOMENTS = "head_moments.inputs"
TARGET_MOMENTS = "head_moments.targets"

_MAX_FEATURE_COUNT = 4096  # the upload grows with its square
_RIDGE_PENALTY = 2.0  # relative to the mean variance of the features
_LOGIT_SCALE = 5.0  # converts regression scores, about 0 to 1, to logits
_ABSENT_CLASS_LOGIT = -2.0
_MIN_CLASS_FRACTION = 1e-5  # a smaller mean of a class indicator is quantization error


@dataclass(frozen=True)
class RidgeHead:
    """The tensors of a linear head: `weight` of shape [class_count, feature_count], and `bias`."""

    weight: TensorInfo
    bias: TensorInfo

    @property
    def moment_layout(self) -> list[TensorInfo]:
        class_count, feature_count = self.weight.shape
        size = feature_count + 1
        return [
            TensorInfo(INPUT_MOMENTS, (size * (size + 1) // 2,), "float32", "private"),
            TensorInfo(TARGET_MOMENTS, (class_count * size,), "float32", "private"),
        ]

    def compute_moments(self, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> Tensors:
        """Return the mean moments of `batches`, which are pairs of the head's inputs and class indices.

        With x a sample's features followed by a constant 1, y its one-hot class, and u = x / |x|, the moments are the
        lower triangle of u uᵀ, and y uᵀ. Each has a norm of at most 1, which bounds a sample's influence.
        """
        class_count, feature_count = self.weight.shape
        input_sums = np.zeros((feature_count + 1, feature_count + 1), np.float32)
        target_sums = np.zeros((class_count, feature_count + 1), np.float32)
        sample_count = 0
        for features, class_indices in batches:
            rows = np.pad(features, ((0, 0), (0, 1)), constant_values=1)
            # Each sample is one row of a least-squares problem, and dividing both sides by |x| only reweights it.
            inverse_norms = 1 / np.linalg.norm(rows, axis=1, keepdims=True)
            rows *= inverse_norms
            input_sums += rows.T @ rows
            np.add.at(target_sums, class_indices, rows * inverse_norms)
            sample_count += len(rows)
        return {
            INPUT_MOMENTS: input_sums[np.tri(feature_count + 1, dtype=bool)] / sample_count,
            TARGET_MOMENTS: target_sums.reshape(-1) / sample_count,
        }

    def solve(self, moments: Tensors) -> Tensors:
        """Return `weight` and `bias` for the mean `moments`. A class without samples gets a constant logit."""
        class_count, feature_count = self.weight.shape
        products = np.zeros((feature_count + 1, feature_count + 1))
        is_lower = np.tri(feature_count + 1, dtype=bool)
        products[is_lower] = products.T[is_lower] = moments[INPUT_MOMENTS]
        target_products = moments[TARGET_MOMENTS].reshape(class_count, -1).astype(np.float64)

        total_weight = max(float(products[-1, -1]), float(np.finfo(np.float32).tiny))
        feature_mean, class_fractions = products[-1, :-1] / total_weight, target_products[:, -1] / total_weight
        covariance = products[:-1, :-1] / total_weight - np.outer(feature_mean, feature_mean)
        cross_covariance = target_products[:, :-1] / total_weight - np.outer(class_fractions, feature_mean)
        penalty = _RIDGE_PENALTY * covariance.trace() / feature_count
        covariance[np.diag_indices(feature_count)] += np.maximum(penalty, np.finfo(np.float32).eps)
        weight = np.linalg.solve(covariance, cross_covariance.T).T

        # Equal row norms keep a class that few clients have from being outscored by the common ones.
        norms = np.linalg.norm(weight, axis=1)
        is_present = (class_fractions > _MIN_CLASS_FRACTION) & (norms > 0)
        scales = np.divide(class_fractions @ norms, norms, out=np.zeros(class_count), where=is_present)
        weight *= _LOGIT_SCALE * scales[:, None]
        return {
            self.weight.name: weight.astype(np.float32),
            self.bias.name: np.where(is_present, -weight @ feature_mean, _ABSENT_CLASS_LOGIT).astype(np.float32),
        }


def cross_validate_ridge(features: np.ndarray, class_indices: np.ndarray) -> float:
    """Return the leave-one-out balanced accuracy, from 0 to 1, of ridge regression on the rows of `features`."""
    sample_count, feature_count = features.shape
    centered = features.astype(np.float64) - features.mean(0)
    kernel = centered @ centered.T
    penalty = max(_RIDGE_PENALTY * kernel.trace() / feature_count, float(np.finfo(np.float32).eps))
    inverse = np.linalg.inv(kernel + penalty * np.eye(sample_count))
    inverse -= 1 / (penalty * sample_count)  # the intercept has no penalty
    is_target = class_indices[:, None] == np.unique(class_indices)
    left_out_scores = is_target - inverse @ is_target / inverse.diagonal()[:, None]
    is_correct = left_out_scores.argmax(1) == is_target.argmax(1)
    return float(np.mean([is_correct[is_class].mean() for is_class in is_target.T]))


def find_ridge_head(signature: Signature, class_count: int) -> RidgeHead | None:
    """Return the head of `signature` if it is a Linear layer with a bias and `class_count` outputs."""
    tensors = [tensor for tensor in signature if tensor.in_head]
    if [len(tensor.shape) for tensor in tensors] != [2, 1]:
        return None
    output_count, feature_count = tensors[0].shape
    return RidgeHead(*tensors) if output_count == class_count and feature_count <= _MAX_FEATURE_COUNT else None
