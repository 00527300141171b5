"""The rule that compares a candidate model with the deployed one. No I/O.

The *current* samples were held out from the candidate, and carry the labels that it was trained on. If those labels
are wrong, the candidate wins on them. The *earlier* samples were held out from the deployed model, and carry the labels
of that time. If the data has drifted, or those labels were wrong, the deployed model wins on them. So neither set
decides alone, and when each model wins on its own set, the cause of the disagreement decides.
"""

from dataclasses import dataclass

import numpy as np

from export.promotion.scoring import ClassScorer, Scorer, ValueScorer, has_shifted

_WORSE_REASON = "the new model is clearly worse"
_SCORE_TOLERANCE = 1e-3  # in points: rounding error
_MAX_RELABELED_FRACTION = 0.1  # of the samples that are in both sets


@dataclass(frozen=True, eq=False)
class PairedPredictions:
    """The predictions of both models on the same samples. Class indices refer to one common list of classes."""

    split_name: str
    input_hashes: np.ndarray
    targets: np.ndarray
    candidate: np.ndarray
    deployed: np.ndarray
    deployed_outputs: np.ndarray
    """One raw output vector of the deployed model for each sample. Their distribution depends only on the inputs."""


def get_refusal_reason(
    scorer: Scorer,
    current_pair: PairedPredictions | None,
    earlier_pair: PairedPredictions | None,
    *,
    trust_labels: bool,
    is_automatic: bool = False,
) -> str | None:
    """Return why the candidate may not replace the deployed model, or None if it may.

    `trust_labels` settles a conflict between the current and the earlier labels in favor of the current ones.
    `is_automatic` marks a refit or further rounds. Those recur without an operator, so losses that are each too small
    to be significant would accumulate: such a candidate is refused for any lower score.
    """
    reason = _get_clear_refusal_reason(scorer, current_pair, earlier_pair, trust_labels)
    if reason is None and is_automatic and current_pair:
        candidate_score = scorer.compute_score(current_pair.candidate, current_pair.targets)
        if candidate_score < scorer.compute_score(current_pair.deployed, current_pair.targets) - _SCORE_TOLERANCE:
            return "the new model, from a refit or further rounds, scores lower"
    return reason


def _get_clear_refusal_reason(
    scorer: Scorer, current_pair: PairedPredictions | None, earlier_pair: PairedPredictions | None, trust_labels: bool
) -> str | None:
    if current_pair and scorer.is_clearly_better(current_pair.deployed, current_pair.candidate, current_pair.targets):
        return _WORSE_REASON
    is_worse_earlier = earlier_pair is not None and scorer.is_clearly_better(
        earlier_pair.deployed, earlier_pair.candidate, earlier_pair.targets
    )
    if current_pair is None:
        return _WORSE_REASON if is_worse_earlier else None
    is_better_now = scorer.is_clearly_better(current_pair.candidate, current_pair.deployed, current_pair.targets)
    if is_worse_earlier and not is_better_now:
        return _WORSE_REASON
    if trust_labels:
        return None
    if earlier_pair is None:
        has_conflict = is_better_now or not scorer.is_better_than_chance(current_pair.candidate, current_pair.targets)
    else:
        has_conflict = is_worse_earlier or scorer.is_clearly_higher(
            (earlier_pair.deployed, earlier_pair.targets), (current_pair.deployed, current_pair.targets)
        )
    if not has_conflict:
        return None
    if not is_better_now:
        # The candidate may be as good as the deployed model, as after a refit. But its samples would become the
        # earlier ones, and their labels would then admit a model that has learned them.
        return "neither model fits the new model's labels; check them, or wait for further rounds"
    if _has_suspect_labels(scorer, current_pair, earlier_pair):
        return "the new model was trained on labels that contradict those of the existing file; check them"
    return None


def _has_suspect_labels(
    scorer: Scorer, current_pair: PairedPredictions, earlier_pair: PairedPredictions | None
) -> bool:
    """Return whether changed labels, not drift or a correction, explain the candidate's lead on `current_pair`."""
    remapped = scorer.remap_predictions(current_pair.deployed, current_pair.targets)
    if scorer.is_clearly_better(remapped, current_pair.deployed, current_pair.targets):
        # The deployed model's errors are systematic, as with swapped classes or another unit. Drift can cause that too.
        is_drift_possible = earlier_pair is None or has_shifted(
            earlier_pair.deployed_outputs, current_pair.deployed_outputs
        )
        if is_drift_possible and scorer.is_clearly_better(current_pair.candidate, remapped, current_pair.targets):
            return False
        if earlier_pair is None:
            return True
        if (
            isinstance(scorer, ValueScorer)
            and is_drift_possible
            and not has_shifted(earlier_pair.targets, current_pair.targets)
        ):
            return False  # an offset in a sensor: the inputs have moved, and the targets have not
        return not _has_cleaner_labels(scorer, remapped, current_pair, earlier_pair)
    if (
        earlier_pair is None
        or _measure_relabeled_fraction(scorer, current_pair, earlier_pair) <= _MAX_RELABELED_FRACTION
    ):
        return False
    return not _has_cleaner_labels(scorer, current_pair.candidate, current_pair, earlier_pair)


def _has_cleaner_labels(
    scorer: Scorer, predictions: np.ndarray, current_pair: PairedPredictions, earlier_pair: PairedPredictions
) -> bool:
    """Return whether `predictions` fit the current labels clearly better than the deployed model fits its own."""
    if isinstance(scorer, ClassScorer) and not np.isin(earlier_pair.targets, current_pair.targets).all():
        return False  # merged classes are easier to predict without being more correct
    return scorer.is_clearly_higher((predictions, current_pair.targets), (earlier_pair.deployed, earlier_pair.targets))


def _measure_relabeled_fraction(
    scorer: Scorer, current_pair: PairedPredictions, earlier_pair: PairedPredictions
) -> float:
    """Return the fraction of the common samples whose target has changed, other than to a new class."""
    _, current_indices, earlier_indices = np.intersect1d(
        current_pair.input_hashes, earlier_pair.input_hashes, return_indices=True
    )
    if len(current_indices) == 0:
        return 0.0
    current_targets, earlier_targets = current_pair.targets[current_indices], earlier_pair.targets[earlier_indices]
    is_relabeled = (current_targets != earlier_targets).reshape(len(current_targets), -1).any(1)
    if isinstance(scorer, ClassScorer):
        is_relabeled &= np.isin(current_targets, earlier_pair.targets)
    return float(is_relabeled.mean())
