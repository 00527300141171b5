"""Runs each method variant with several seeds on the same clients, and selects the variant to recommend."""

import logging
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from fedbn.errors import FedbnError
from fedbn.task import Task
from fedbn_sim.compare.trial import Trial, TrialResult
from fedbn_sim.compare.variants import MethodVariant

logger = logging.getLogger(__name__)

Split = Literal["test", "validation"]
_CUSTOM_METRIC_NAME = "metric"


@dataclass(frozen=True)
class VariantResult:
    """The trial results of one variant, one for each seed. Only the first has curves."""

    variant: MethodVariant
    trial_results: list[TrialResult]

    @property
    def error(self) -> str | None:
        return next((result.error for result in self.trial_results if result.error), None)

    @property
    def client_means(self) -> dict[str, float]:
        """The test metric by client id, averaged over seeds."""
        return {
            client_id: statistics.fmean(result.test_metrics[client_id] for result in self.trial_results)
            for client_id in self.trial_results[0].test_metrics
        }

    @property
    def bytes_up(self) -> int:
        return round(statistics.fmean(result.bytes_up for result in self.trial_results))

    @property
    def bytes_down(self) -> int:
        return round(statistics.fmean(result.bytes_down for result in self.trial_results))

    @property
    def shares_norm(self) -> bool:
        return self.trial_results[0].shares_norm

    def compute_seed_means(self, split: Split = "test") -> list[float]:
        """Return, for each seed, the unweighted mean over clients of the metric on `split`."""
        return [
            statistics.fmean((result.test_metrics if split == "test" else result.validation_metrics).values())
            for result in self.trial_results
        ]

    def compute_mean(self, split: Split = "test") -> float:
        return statistics.fmean(self.compute_seed_means(split))

    def compute_std(self, split: Split = "test") -> float:
        """Return the sample standard deviation across seeds of the metric on `split`, or 0 for a single seed."""
        return statistics.stdev(self.compute_seed_means(split)) if len(self.trial_results) > 1 else 0.0


@dataclass(frozen=True)
class Comparison:
    task: Task
    metric_name: str
    results: list[VariantResult]

    @property
    def successful_results(self) -> list[VariantResult]:
        return [result for result in self.results if not result.error]

    @property
    def failed_results(self) -> list[VariantResult]:
        return [result for result in self.results if result.error]

    def recommend_variant(self) -> tuple[VariantResult | None, str]:
        """Return the recommended variant's result, or None, and a message that gives the reason.

        Variants within one standard deviation of the best are tied. A tie goes to a variant that keeps BatchNorm
        state local, then to one that uploads nothing, then to the better metric.
        """
        candidates = [result for result in self.successful_results if not result.variant.is_centralized]
        if not candidates:
            return None, "No federated method finished, so none is recommended."
        split: Split = "validation" if candidates[0].trial_results[0].validation_metrics else "test"
        sign = -1 if self.metric_name in self.task.data.get_task_type().minimized_metrics else 1

        def get_signed_metric(result: VariantResult) -> float:
            return sign * result.compute_mean(split)

        def is_tied_with_best(result: VariantResult) -> bool:
            tolerance = max(best.compute_std(split), result.compute_std(split))
            return get_signed_metric(best) - get_signed_metric(result) <= tolerance

        best = max(candidates, key=get_signed_metric)
        selected = min(
            filter(is_tied_with_best, candidates),
            key=lambda result: (result.shares_norm, result.bytes_up > 0, -get_signed_metric(result)),
        )
        return selected, self._format_recommendation(selected, best, split)

    def _format_recommendation(self, selected: VariantResult, best: VariantResult, split: Split) -> str:
        metric_description = f"{self.metric_name.replace('_', ' ')} on the {split} rows"
        if selected is best:
            reason = f"it has the best {metric_description} ({best.compute_mean(split):.4g})"
        else:
            advantage = "keeps BatchNorm state on the device" if selected.bytes_up else "sends nothing"
            reason = (
                f"its {metric_description} ({selected.compute_mean(split):.4g}) is within one standard deviation of "
                f"{best.variant.label}'s ({best.compute_mean(split):.4g}), and it {advantage}"
            )
        sentences = [f"Use {selected.variant.label}: {reason}."]
        if selected.shares_norm:
            sentences.append("Its devices must pass --share-norm.")
        if split == "test":
            sentences.append("There are no validation rows, so its test metric is optimistically biased.")
        if len(selected.trial_results) == 1:
            sentences.append("One seed gives no standard deviation: try --seeds 3.")
        return " ".join(sentences)


def run_comparison(
    task: Task,
    variants: Sequence[MethodVariant],
    run_trials: Callable[[list[Trial]], Iterator[TrialResult]],
    *,
    seed_count: int,
    metric_name: str | None = None,
    record_curves: bool = False,
    model: str | None = None,
    init: str | None = None,
) -> Comparison:
    """Run `seed_count` trials of each of `variants` through `run_trials`, a function of `executors`."""
    task_type = task.data.get_task_type()
    valid_names = task_type.metric_names
    metric_name = metric_name or task_type.primary_metric
    if metric_name not in valid_names and not (metric_name == _CUSTOM_METRIC_NAME and model):
        raise FedbnError(
            f"--score {metric_name!r} is not a metric of this task: choose {' or '.join(valid_names)}, "
            f"or {_CUSTOM_METRIC_NAME!r} if a custom model defines it"
        )
    trials = [
        Trial(variant, (task.seed + offset) % 2**32, metric_name, record_curves and offset == 0, model, init)
        for variant in variants
        for offset in range(seed_count)
    ]
    results = {variant.label: VariantResult(variant, []) for variant in variants}
    for trial_number, (trial, result) in enumerate(zip(trials, run_trials(trials), strict=True), 1):
        results[trial.variant.label].trial_results.append(result)
        summary = result.error or f"{metric_name} {statistics.fmean(result.test_metrics.values()):.4g}"
        logger.info("%d/%d %s, seed %d: %s", trial_number, len(trials), trial.variant.label, trial.seed, summary)
    return Comparison(task, metric_name, list(results.values()))
