import numpy as np
import pytest

from edge_client.training import schedule


@pytest.mark.parametrize("batch_size", [1, 2, 3, 32])
def test_shuffled_batches_cover_each_sample_once_without_singletons(batch_size):
    for count in range(2, 70):
        batches = schedule.make_shuffled_batches(count, batch_size, np.random.default_rng(count))
        assert sorted(np.concatenate(batches)) == list(range(count))
        assert min(batch_size, 2) <= min(map(len, batches)) <= max(map(len, batches)) <= max(batch_size, 3)
