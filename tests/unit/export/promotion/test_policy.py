"""The gate's rule, on nearest-neighbor models that are fitted to good, wrong and drifted data."""

import numpy as np
import pytest

from export.promotion.policy import PairedPredictions, get_refusal_reason
from export.promotion.scoring import create_scorer
from fedbn.config.data import DataConfig

HELD_OUT_COUNT = 90
CENTROIDS = np.array([[0, 0], [4, 0], [0, 4]])
CLASS_SCORER = create_scorer(DataConfig(kind="table", features=["x"], classes=["a", "b", "c"]).get_task_type())
VALUE_SCORER = create_scorer(DataConfig(kind="table", features=["x"], targets=["y"]).get_task_type())


def make_class_data(seed, relabel=lambda labels, inputs, rng: labels, offset=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=600)
    inputs = CENTROIDS[labels] + rng.normal(0, 0.9, (600, 2))
    return inputs + offset, relabel(labels, inputs, rng)


def make_value_data(seed, relabel=lambda values, inputs, rng: values, offset=0):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(0, 1, (600, 2))
    return inputs + offset, relabel(10 + inputs @ [[3], [1]] + rng.normal(0, 0.3, (600, 1)), inputs, rng)


def predict(data, inputs):
    """Return the predictions and the outputs of a model fitted to the rows of `data` that are not held out."""
    train_inputs, targets = (array[HELD_OUT_COUNT:] for array in data)
    if targets.ndim == 2:
        weights = np.linalg.lstsq(np.c_[train_inputs, np.ones(len(targets))], targets, rcond=None)[0]
        return (np.c_[inputs, np.ones(len(inputs))] @ weights,) * 2
    neighbors = np.linalg.norm(inputs[:, None] - train_inputs, axis=2).argsort(1)[:, :25]
    votes = np.eye(3)[targets[neighbors]].sum(1)
    return votes.argmax(1), votes


def decide(old_data, new_data, *, has_earlier_samples=True, is_rollback=False, candidate_data=None):
    def predict_held_out(data):
        inputs, targets = (array[:HELD_OUT_COUNT] for array in data)
        input_hashes = np.ascontiguousarray(inputs[:, 0]).view(np.uint64)
        return PairedPredictions(
            "", input_hashes, targets, predict(candidate_data or new_data, inputs)[0], *predict(old_data, inputs)
        )

    scorer = VALUE_SCORER if new_data[1].ndim == 2 else CLASS_SCORER
    earlier = predict_held_out(old_data) if has_earlier_samples else None
    return get_refusal_reason(scorer, predict_held_out(new_data), earlier, trust_labels=is_rollback)


def rotate_classes(labels, inputs, rng):
    return (labels + 1) % 3


def rotate_most_classes(labels, inputs, rng):
    return np.where(rng.random(len(labels)) < 0.65, (labels + 1) % 3, labels)


def shuffle_labels(labels, inputs, rng):
    return rng.permutation(labels)


def label_by_other_rule(labels, inputs, rng):
    return np.digitize(inputs.sum(1) % 6, [2, 4])


BAD_LABELS = {
    "rotated": (make_class_data, rotate_classes),
    "mostly_rotated": (make_class_data, rotate_most_classes),
    "two_swapped": (make_class_data, lambda labels, inputs, rng: np.array([1, 0, 2])[labels]),
    "merged": (make_class_data, lambda labels, inputs, rng: labels.clip(1)),
    "constant": (make_class_data, lambda labels, inputs, rng: 0 * labels),
    "shuffled": (make_class_data, shuffle_labels),
    "other_unit": (make_value_data, lambda values, inputs, rng: values / 100),
    "negated": (make_value_data, lambda values, inputs, rng: -values),
    "shuffled_values": (make_value_data, shuffle_labels),
}


@pytest.mark.parametrize("kind", BAD_LABELS)
@pytest.mark.parametrize("new_seed", [0, 1], ids=["same_inputs", "new_inputs"])
def test_model_of_bad_labels_is_refused(kind, new_seed):
    make_data, relabel = BAD_LABELS[kind]
    assert decide(make_data(0), make_data(new_seed, relabel))


@pytest.mark.parametrize("kind", ["rotated", "constant", "shuffled", "other_unit", "shuffled_values"])
def test_model_of_bad_labels_is_refused_without_earlier_samples(kind):
    make_data, relabel = BAD_LABELS[kind]
    assert decide(make_data(0), make_data(0, relabel), has_earlier_samples=False)


@pytest.mark.parametrize("kind", ["mostly_rotated", "merged", "constant", "shuffled", "shuffled_values"])
def test_model_of_corrected_labels_replaces_model_of_bad_labels(kind):
    make_data, relabel = BAD_LABELS[kind]
    assert decide(make_data(0, relabel), make_data(0)) is None


@pytest.mark.parametrize(("make_data", "offset"), [(make_class_data, 3), (make_class_data, -9), (make_value_data, 2)])
def test_model_of_drifted_inputs_is_accepted(make_data, offset):
    assert decide(make_data(0), make_data(1, offset=offset)) is None


@pytest.mark.parametrize("relabel", [rotate_classes, shuffle_labels])
@pytest.mark.parametrize("has_earlier_samples", [True, False])
def test_unchanged_model_with_bad_labels_is_refused(relabel, has_earlier_samples):
    good_data, bad_data = make_class_data(0), make_class_data(0, relabel)
    assert decide(good_data, bad_data, candidate_data=good_data, has_earlier_samples=has_earlier_samples)


def test_other_labeling_rule_is_drift_only_on_new_samples():
    assert decide(make_class_data(0), make_class_data(1, label_by_other_rule)) is None
    assert "labels that contradict" in decide(make_class_data(0), make_class_data(0, label_by_other_rule))


def test_rollback_settles_symmetric_label_conflict_but_not_worse_model():
    good_data, rotated_data = make_class_data(0), make_class_data(0, rotate_classes)
    assert decide(rotated_data, good_data)
    assert decide(rotated_data, good_data, is_rollback=True) is None
    assert decide(good_data, make_class_data(0, shuffle_labels), is_rollback=True)


def test_equally_good_models_are_rarely_refused():
    reasons = [decide(make_class_data(seed), make_class_data(seed + 100)) for seed in range(20)]
    assert reasons.count(None) >= 19


@pytest.mark.parametrize(("error_count", "expected"), [(3, False), (6, True)])
def test_difference_is_clear_only_when_sign_test_is_significant(error_count, expected):
    targets = np.arange(20) % 2
    worse = np.where(np.arange(20) < error_count, 1 - targets, targets)
    assert CLASS_SCORER.is_clearly_better(targets, worse, targets) == expected == (0.5**error_count < 0.05)


@pytest.mark.parametrize(("candidate_errors", "is_refused"), [([0, 1], True), ([1], False), ([], False)])
def test_automatic_candidate_is_refused_for_any_lower_score(candidate_errors, is_refused):
    targets = np.arange(90) % 3
    candidate, deployed = (np.where(np.isin(range(90), rows), 2, targets) for rows in (candidate_errors, [0]))
    pair = PairedPredictions("", np.arange(90), targets, candidate, deployed, np.eye(3)[deployed])
    assert get_refusal_reason(CLASS_SCORER, pair, pair, trust_labels=False) is None
    assert bool(get_refusal_reason(CLASS_SCORER, pair, pair, trust_labels=False, is_automatic=True)) == is_refused


def test_losing_rare_class_is_clearly_worse():
    targets = (np.arange(1000) < 8).astype(int)
    assert CLASS_SCORER.is_clearly_better(targets, 0 * targets, targets)


def test_task_type_without_own_scorer_is_compared_by_its_agreement():
    scorer = create_scorer(DataConfig(kind="text", shape=[4], vocabulary=["a", "b", "c"]).get_task_type())
    right, wrong = np.random.default_rng(0).integers(3, size=(2, 30, 4))

    def pair(candidate, deployed):
        return PairedPredictions("", np.arange(30), right, candidate, deployed, np.zeros((30, 3)))

    assert get_refusal_reason(scorer, pair(wrong, right), None, trust_labels=False)
    assert get_refusal_reason(scorer, pair(right, wrong), pair(right, wrong), trust_labels=False) is None
