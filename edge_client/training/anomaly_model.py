"""A `LocalModel` for anomaly detection, which also fits the client's references and its threshold."""

import logging
import math
from pathlib import Path

import numpy as np
import torch

from edge_client.data.datasets import BatchDataset, count_classes
from edge_client.training.local_model import LocalModel
from edge_client.training.schedule import make_sequential_batches
from fedbn.errors import DivergenceError
from fedbn.model_factory import ModelSource
from fedbn.models.anomaly.reference_set import MAX_FIT_VALUE_COUNT
from fedbn.models.anomaly.score_scaler import ScoreScaler
from fedbn.models.anomaly.threshold import compute_threshold, find_contamination
from fedbn.models.architectures.anomaly_detector import find_anomaly_head
from fedbn.task import Task
from fedbn.task_types.anomaly_detection import ANOMALY, LABELS
from fedbn.tensors import Tensors
from firmware_profiles.profile import Profile

logger = logging.getLogger(__name__)

_MAX_FIT_SAMPLE_COUNT = 4096
_MIN_FIT_SAMPLE_LIMIT = 64
_MIN_POSITIONS_PER_SAMPLE = 32


class AnomalyModel(LocalModel):
    """The validation samples set the threshold, so no metric is computed on them."""

    def __init__(
        self,
        task: Task,
        dataset: BatchDataset,
        client_id: str,
        source: ModelSource,
        profile: Profile,
        cache_directory: Path | None,
    ) -> None:
        super().__init__(task, dataset, client_id, source, profile, cache_directory)
        self._calibration_inputs, self.validation_tail_inputs = self.validation_tail_inputs, None
        self._all_inputs = self.trunk.transform(dataset)
        if anomaly_count := count_classes(dataset, len(LABELS))[ANOMALY]:
            logger.warning(
                "%d of the %d training samples have a label outside data.normal_labels. Training ignores labels, "
                "and tolerates only a few percent of anomalies: move those samples to the test split",
                anomaly_count,
                len(dataset),
            )

    def run_fit_local_hooks(self) -> None:
        super().run_fit_local_hooks()
        self._has_current_references = False  # they are fitted on first use, after the frozen weights are loaded

    def load_shared_tensors(self, shared_tensors: Tensors) -> None:
        super().load_shared_tensors(shared_tensors)
        if not self._has_current_references:
            self._fit_references(self.tail_inputs)
            self._has_current_references = True

    def calibrate_outputs(self, *, is_final: bool = False) -> None:
        """Set the threshold to the score that normal validation samples exceed with `data.false_alarm_rate`.

        In the final model, those samples then join the references, which lowers the scores of normal data further.
        """
        dataset, config = self._calibration_inputs, self.task.data
        (scaler,) = (module for module in self.module.modules() if isinstance(module, ScoreScaler))
        assert dataset is not None
        scaler.threshold.fill_(1)
        self.module.eval()
        batches = self.trunk.tail_runner.run_batches(dataset, make_sequential_batches(len(dataset), self.batch_size))
        scores = np.concatenate([outputs.numpy(force=True).ravel() for outputs, _ in batches])
        if not np.isfinite(scores).all() or scores.min() < 0:
            raise DivergenceError(
                f"the anomaly scores must be finite and at least 0, but they range from {scores.min():g} to "
                f"{scores.max():g}: make the model return an error for each sample, or lower train.lr"
            )
        is_outlier = find_contamination(scores)
        threshold = compute_threshold(scores[~is_outlier], config.false_alarm_rate)
        scaler.threshold.fill_(threshold)
        if is_final:
            self._fit_references(self._all_inputs)
            logger.info(
                "set the threshold for a false alarm rate of %g on %d held-out samples, ignoring %d as anomalous",
                config.false_alarm_rate,
                len(scores),
                is_outlier.sum(),
            )

    @torch.no_grad()
    def _fit_references(self, tail_inputs: BatchDataset) -> None:
        """Fit a built-in model to evenly spaced samples and random positions, within `MAX_FIT_VALUE_COUNT` values."""
        if (head := find_anomaly_head(self.module)) is None:
            return
        extractor, rng = head.extractor, np.random.default_rng(0)
        row_count = MAX_FIT_VALUE_COUNT // extractor.feature_count
        sample_limit = row_count // min(extractor.position_count, _MIN_POSITIONS_PER_SAMPLE)
        sample_count = min(len(tail_inputs), max(sample_limit, _MIN_FIT_SAMPLE_LIMIT), _MAX_FIT_SAMPLE_COUNT)
        indices = np.arange(sample_count) * len(tail_inputs) // sample_count
        batch_indices = (indices[batch] for batch in make_sequential_batches(sample_count, self.batch_size))
        position_count = math.ceil(row_count / sample_count)
        features = [
            sample[np.sort(rng.permutation(len(sample))[:position_count])]
            for inputs, _ in self.trunk.tail_runner.capture_layer_inputs(head, tail_inputs, batch_indices)
            for sample in extractor(inputs).numpy(force=True)
        ]
        if outlier_count := head.fit_references(np.stack(features)):
            logger.debug(
                "%d of %d training samples look anomalous, and are not references", outlier_count, sample_count
            )
