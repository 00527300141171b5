import numpy as np
import pytest

from fedbn.errors import FedbnError
from fedbn_sim.partition import Partitioner, partition_indices

LABELS = np.repeat(np.arange(10), 400)
INVALID_PARTITIONS = ("classes", "classes:1.5", "dirichlet:nan", "quantity:0", "x:1")


def make_partition(text, client_count, seed=0):
    proportions = Partitioner.from_string(text).sample_proportions(LABELS, client_count, np.random.default_rng(seed))
    return partition_indices(LABELS, proportions)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("text", ["classes:3", "dirichlet:0.1", "quantity:1", "even"])
def test_partition_assigns_each_row_to_exactly_one_client(text, seed):
    partition = make_partition(text, 7, seed)
    assert sorted(np.concatenate(partition)) == list(range(len(LABELS)))
    assert min(map(len, partition)) >= 2


def test_classes_partition_gives_each_client_equal_class_counts():
    for indices in make_partition("classes:2", 20):
        assert np.unique(LABELS[indices], return_counts=True)[1].tolist() == [100, 100]


def test_dirichlet_partition_has_more_skew_when_alpha_is_smaller():
    def compute_majority_fraction(text):
        return np.mean([np.bincount(LABELS[indices]).max() / len(indices) for indices in make_partition(text, 10)])

    assert compute_majority_fraction("dirichlet:0.1") > 0.4 > 0.15 > compute_majority_fraction("dirichlet:100")


def test_quantity_partition_varies_sizes_and_preserves_class_proportions():
    partition = make_partition("quantity:0.5", 8)
    assert max(map(len, partition)) > 5 * min(map(len, partition))
    assert all(np.ptp(np.bincount(LABELS[indices], minlength=10)) <= 1 for indices in partition)


@pytest.mark.parametrize(
    ("text", "client_count", "expected_message"),
    [
        *((text, 5, "invalid --partition") for text in INVALID_PARTITIONS),
        ("classes:2", 3, "choose classes:4 to classes:10"),
        ("classes:11", 3, "cannot partition 10 classes"),
        ("even", 3000, "fewer --clients"),
        ("dirichlet:0.0001", 30, "less skew"),
    ],
)
def test_partitioner_raises_when_partition_is_invalid_or_infeasible(text, client_count, expected_message):
    with pytest.raises(FedbnError, match=expected_message):
        make_partition(text, client_count)
