"""The entry point of the package, and the local training round."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_client.data.datasets import BatchDataset, DatasetSplits, count_classes
from edge_client.training import schedule
from edge_client.training.anomaly_model import AnomalyModel
from edge_client.training.head_fitting import compute_head_moments, initialize_local_head
from edge_client.training.local_model import LocalModel
from edge_client.training.local_training import (
    QUICK_CALIBRATION_SAMPLE_COUNT,
    calibrate_statistics,
    iter_batches,
    open_training_loop,
)
from edge_client.training.personalization import approximate_personalization, personalize_model
from edge_client.training.private_model import PrivateModel
from edge_client.training.regression import write_target_statistics
from fedbn.errors import DataError
from fedbn.formatting import format_truncated_list
from fedbn.model_factory import ModelSource
from fedbn.models.anomaly.input_monitor import fit_input_monitor
from fedbn.models.reference import get_reference_sample_count, record_reference
from fedbn.privacy.mechanisms import SampledGaussian
from fedbn.task import Task
from fedbn.tensors import Tensors
from firmware_profiles.detect import resolve_profile
from firmware_profiles.profile import Profile

logger = logging.getLogger(__name__)

StepCallback = Callable[[int, int], bool]

_MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class TrainResult:
    sample_count: int
    step_count: int
    loss: float | None  # None if it is withheld
    metrics: dict[str, float]
    extra_tensors: Tensors


class Trainer:
    """Trains, personalizes and evaluates one client's model.

    Each round is seeded from `task.seed`, `client_id` and the round number, and uses new optimizer state. A restarted
    client therefore reproduces a round exactly from its local tensors and the global model.

    A frozen trunk's outputs are cached in `cache_directory`, or in the system's temporary directory if it is None.
    """

    def __init__(
        self,
        task: Task,
        data: DatasetSplits,
        *,
        client_id: str,
        model: ModelSource = None,
        profile: Profile | None = None,
        cache_directory: Path | None = None,
    ) -> None:
        self.task = task
        self.data = data
        self.can_train = data.train.is_labeled
        local_model_class = PrivateModel if task.privacy.is_differentially_private else LocalModel
        if task.data.get_task_type().detects_anomalies:
            local_model_class = AnomalyModel
        self._local_model = local_model_class(
            task, data.train, client_id, model, profile or resolve_profile(None), cache_directory
        )
        self.validation = self._local_model.validation
        self.augmentations = self._local_model.augmentations
        self.model = self._local_model.module
        self.method = self._local_model.method
        self.signature = self._local_model.signature
        self.batch_size = self._local_model.batch_size
        self.hyperparameters = self._local_model.hyperparameters
        self.missing_classes = self._find_absent_classes(self._local_model.class_counts) if self.can_train else []
        """The classes without a training sample."""
        self.uncovered_classes: list[str] = []
        """The classes without a sample in the data that `finalize_model` evaluated on."""
        if self.missing_classes:
            class_list = format_truncated_list(self.missing_classes, _MAX_LISTED_CLASSES)
            logger.info("this device has no training samples of %s: it relies on other devices for those", class_list)

    def get_tensors(self) -> Tensors:
        """Return all tensors of the model. On the CPU these are views, which training modifies."""
        return self._local_model.get_tensors()

    def load_tensors(self, tensors: Tensors) -> None:
        self._local_model.load_tensors(tensors)

    def get_local_state(self) -> Tensors:
        """Return copies of the tensors that are not frozen, and that the global model does not overwrite."""
        tensors = self.get_tensors()
        local_names = [t.name for t in self.signature if not (self.method.is_downloaded(t) or t.is_frozen)]
        return {name: tensors[name].copy() for name in local_names}

    def restore_local_state(self, local_state: Tensors) -> None:
        """Load `local_state`, then rerun the `fit_local` hooks, because the training data may have changed."""
        self.load_tensors(local_state)
        self._local_model.run_fit_local_hooks()

    def train_round(
        self,
        round_number: int,
        shared_tensors: Tensors,
        *,
        budget_s: float = math.inf,
        on_step: StepCallback = lambda step_count, total_step_count: True,
        schedule_rounds: range | None = None,
    ) -> TrainResult:
        """Train for one round, starting from `shared_tensors`.

        Stops early, after at least one step, if `budget_s` elapses or `on_step(step_count, total_step_count)` is False.
        The learning rate schedule spans `schedule_rounds`, by default all rounds of the task. The `validation_` metrics
        are those of `shared_tensors` before training.
        """
        if not self.can_train:
            raise DataError("this device's data has no labels, so it can only calibrate the final model")
        start_time = time.monotonic()
        local_model = self._local_model
        local_model.load_shared_tensors(shared_tensors)
        if self.method.is_closed_form_round(self.signature, round_number):
            return self._compute_head_moments(round_number, start_time + budget_s, on_step)
        initialize_local_head(local_model)
        validation_metrics = self._evaluate_validation()
        schedule_rounds = schedule_rounds or range(1, self.task.rounds.count + 1)
        round_index = round_number - schedule_rounds.start
        phases = self.method.get_phases()
        total_step_count = local_model.steps_per_round * sum(phase.pass_count for phase in phases)
        metrics = local_model.create_training_metrics()
        losses: list[float] = []
        extra_tensors: Tensors = {}
        phase_end_step, is_active = 0, True

        def should_continue() -> bool:
            # Each phase gets a proportional part of `budget_s`, so that a slow client also runs the last phase.
            nonlocal is_active
            is_active = is_active and on_step(len(losses), total_step_count)
            return is_active and time.monotonic() - start_time < budget_s * phase_end_step / total_step_count

        with local_model.seed_rng(round_number) as rng:
            for phase in phases:
                step_count = local_model.steps_per_round * phase.pass_count
                phase_end_step += step_count
                progress_values = (round_index + np.arange(step_count) / step_count) / len(schedule_rounds)
                with (
                    open_training_loop(local_model, phase.is_trainable, uses_proximal_term=True) as loop,
                    self.method.wrap_training(self.model, round_number) as extra_tensors,
                ):
                    for loss in loop.run_steps(iter_batches(local_model, rng), progress_values, metrics):
                        losses.append(loss)
                        local_model.governor.pause_if_hot(should_continue)
                        if not should_continue():
                            break
                if not is_active:
                    break
            if not self.method.tracks_statistics:  # an export during the run needs running statistics
                calibrate_statistics(local_model, QUICK_CALIBRATION_SAMPLE_COUNT, rng)
        write_target_statistics(self.model)
        local_model.calibrate_outputs()
        all_metrics = metrics.compute("train_") | validation_metrics
        return TrainResult(len(local_model.dataset), len(losses), float(np.mean(losses)), all_metrics, extra_tensors)

    def train_private_round(
        self, shared_tensors: Tensors, mechanism: SampledGaussian, on_step: StepCallback
    ) -> TrainResult:
        """Train for one round by DP-SGD. The result has no metrics, and counts that do not depend on the data."""
        assert isinstance(self._local_model, PrivateModel)
        self._local_model.load_shared_tensors(shared_tensors)
        self._local_model.run_private_steps(mechanism, on_step)
        return TrainResult(
            sample_count=1, step_count=self.hyperparameters.min_steps, loss=None, metrics={}, extra_tensors={}
        )

    def finalize_model(self, shared_tensors: Tensors, *, is_late_joiner: bool) -> dict[str, float]:
        """Personalize the final `shared_tensors`, and return its test and validation metrics.

        Without labeled test data, the training metrics replace the test metrics.
        """
        self._local_model.load_shared_tensors(shared_tensors)
        personalize_model(self._local_model, is_late_joiner=is_late_joiner)
        self._local_model.calibrate_outputs(is_final=True)
        if self.data.test is not None and self.data.test.is_labeled and len(self.data.test):
            dataset, metrics = self.data.test, self.evaluate(self.data.test)
        elif self.can_train:
            dataset = self._local_model.dataset
            metrics = _add_prefix("train_", self._local_model.evaluate_tail(self._local_model.tail_inputs))
        else:
            return {}
        self._report_uncovered_classes(dataset)
        return metrics | self._evaluate_validation()

    def record_reference(self) -> Tensors:
        """Return the reference of the current model on evenly spaced training samples, and its input monitor."""
        sample_count = get_reference_sample_count(self.task.data.input_shape)
        indices = np.unique(np.linspace(0, len(self.data.train) - 1, sample_count).astype(np.int64))
        inputs, _ = self.data.train.get_batch(indices)
        monitor_state = fit_input_monitor(
            self.task.data, len(self.data.train), lambda indices: self.data.train.get_batch(indices)[0]
        )
        return record_reference(self.model, np.asarray(inputs, self.task.data.input_dtype)) | monitor_state

    @contextmanager
    def preview_final_model(self, shared_tensors: Tensors) -> Iterator[None]:
        """Inside the context, the model approximates the result of `finalize_model`. It is restored on exit."""
        original_tensors = self._local_model.copy_unfrozen_tensors()
        self._local_model.load_shared_tensors(shared_tensors)
        approximate_personalization(self._local_model)
        self._local_model.calibrate_outputs()
        try:
            yield
        finally:
            self.load_tensors(original_tensors)

    def evaluate(self, dataset: BatchDataset, prefix: str = "") -> dict[str, float]:
        """Return the model's metrics on `dataset`, with `prefix` before each name."""
        return _add_prefix(prefix, self._local_model.evaluate(dataset))

    def _evaluate_validation(self) -> dict[str, float]:
        tail_inputs = self._local_model.validation_tail_inputs
        if tail_inputs is None:
            return {}
        return _add_prefix("validation_", self._local_model.evaluate_tail(tail_inputs, with_loss=True))

    def _compute_head_moments(self, round_number: int, deadline: float, on_step: StepCallback) -> TrainResult:
        """Run a closed-form round, in which a step is one batch. Its loss is that of a head without information."""
        sample_count, step_count = len(self._local_model.dataset), 0

        def iter_batch_indices(batch_indices: list[np.ndarray]) -> Iterator[np.ndarray]:
            nonlocal step_count
            for indices in batch_indices:
                yield indices
                step_count += 1
                if not on_step(step_count, len(batch_indices)) or time.monotonic() >= deadline:
                    return

        with self._local_model.seed_rng(round_number) as rng:
            batch_indices = schedule.make_shuffled_batches(sample_count, self.batch_size, rng)
            moments = compute_head_moments(self._local_model, iter_batch_indices(batch_indices))
        return TrainResult(sample_count, step_count, math.log(self.task.data.output_size), {}, moments)

    def _report_uncovered_classes(self, evaluated_dataset: BatchDataset) -> None:
        if self._local_model.task_type.has_class_labels:
            self.uncovered_classes = self._find_absent_classes(
                count_classes(evaluated_dataset, self.task.data.output_size)
            )
        if self.uncovered_classes:
            class_list = format_truncated_list(self.uncovered_classes, _MAX_LISTED_CLASSES)
            logger.warning(
                "this device's scores do not cover %s: it has no samples of those to evaluate on", class_list
            )

    def _find_absent_classes(self, class_counts: np.ndarray) -> list[str]:
        task_type = self._local_model.task_type
        return (
            [task_type.output_names[i] for i in np.flatnonzero(class_counts == 0)] if task_type.has_class_labels else []
        )


def _add_prefix(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in metrics.items()}
