"""The built-in model of `anomaly_detection`: a shared autoencoder and local references, on fixed features."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedbn.config.data import DataConfig
from fedbn.models.anomaly.features import DETECTOR_FEATURES, FeatureExtractor
from fedbn.models.anomaly.reference_set import ReferenceSet
from fedbn.models.anomaly.score_scaler import ScoreScaler
from fedbn.models.architectures.backbone import Backbone, split_feature_maps
from fedbn.models.layers import TaskHead, make_dense_block, make_sequential

_PATCH_STRIDES = (8, 16, 32)
_HIDDEN_SIZE = 64
_NOISE_STD = 0.5
_MAX_TRAINED_POSITIONS = 32
_MAX_INPUT_Z_SCORE = 6
_TOP_POSITION_FRACTION = 0.02


class PatchFeatures(FeatureExtractor):
    """For each cell of a `Backbone`'s middle feature map: its values, and those of the finer and the coarser map."""

    max_centroid_count = 512
    is_whitened = True

    def __init__(self, feature_shapes: list[tuple[int, ...]]) -> None:
        super().__init__()
        self.feature_shapes = feature_shapes
        self.feature_count = sum(shape[0] for shape in feature_shapes)
        self.position_count = math.prod(feature_shapes[1][1:])

    def forward(self, features: Tensor) -> Tensor:
        fine, middle, coarse = split_feature_maps(features, self.feature_shapes)
        height, width = self.feature_shapes[1][1:]
        enlarged = functional.interpolate(coarse, scale_factor=2.0)[:, :, :height, :width]
        pooled = functional.avg_pool2d(fine, 2, ceil_mode=True, count_include_pad=False)
        return torch.cat([pooled, middle, enlarged], 1).flatten(2).transpose(1, 2)


class AnomalyHead(TaskHead):
    """Returns [N, 1]: the denoising error in training mode, and otherwise the unscaled anomaly score.

    A position's score combines two squared errors of its standardized features: that of the fleet's autoencoder,
    and the distance to the client's nearest reference. A sample's score is that of its worst positions.
    """

    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__()
        self.extractor = extractor
        self.references = ReferenceSet(extractor)
        self.autoencoder = nn.Sequential(
            make_dense_block(extractor.feature_count, _HIDDEN_SIZE),
            make_dense_block(_HIDDEN_SIZE, _HIDDEN_SIZE),
            nn.Linear(_HIDDEN_SIZE, extractor.feature_count),
        )
        self._top_count = math.ceil(_TOP_POSITION_FRACTION * extractor.position_count)

    def forward(self, inputs: Tensor) -> Tensor:
        features = self.extractor(inputs).float()
        if self.training:
            z_scores = self.references.standardize(
                features[:, torch.randperm(features.shape[1])[:_MAX_TRAINED_POSITIONS]]
            )
            return self._measure_errors(z_scores + _NOISE_STD * torch.randn_like(z_scores), z_scores).mean((1, 2))[
                :, None
            ]
        z_scores = self.references.standardize(features)
        # The fourth power keeps a few deviating features, such as one sensor's, from being diluted by the others.
        errors = self.references(z_scores) + (self._measure_errors(z_scores, z_scores) ** 2).mean(2).sqrt()
        return errors.topk(self._top_count, 1).values.mean(1, keepdim=True).sqrt()

    def fit_references(self, features: np.ndarray) -> int:
        """Fit the local state to the inliers of `features` [N, P, D], and return the number of the other samples."""
        is_inlier = self.references.find_inliers(features)
        self.references.fit(features[is_inlier])
        return int(np.count_nonzero(~is_inlier))

    def _measure_errors(self, inputs: Tensor, z_scores: Tensor) -> Tensor:
        # Bounded inputs prevent an extreme sample from dominating BatchNorm, and from being reconstructed linearly.
        outputs = self.autoencoder(inputs.flatten(0, 1).clamp(-_MAX_INPUT_Z_SCORE, _MAX_INPUT_Z_SCORE))
        return (outputs.reshape(z_scores.shape) - z_scores) ** 2


def build_autoencoder(data: DataConfig) -> nn.Sequential:
    return make_sequential(head=AnomalyHead(DETECTOR_FEATURES[data.kind](data)), scaler=ScoreScaler())


def find_anomaly_head(model: nn.Module) -> AnomalyHead | None:
    return next((module for module in model.children() if isinstance(module, AnomalyHead)), None)


def build_image_detector(classifier: nn.Module, data: DataConfig) -> nn.Sequential:
    """Return a detector on the feature maps of `classifier`. Its layers are never trained: they would collapse."""
    backbone = Backbone(classifier, data.input_shape, _PATCH_STRIDES).requires_grad_(False)
    head = AnomalyHead(PatchFeatures(backbone.feature_shapes))
    return make_sequential(backbone=backbone, head=head, scaler=ScoreScaler())
