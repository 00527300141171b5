import numpy as np

from edge_client.data.datasets import ArrayDataset, count_classes, select_subset


def test_count_classes_covers_every_batch_and_absent_classes():
    dataset = ArrayDataset(np.zeros((130, 1)), np.repeat([0, 2], [100, 30]))
    assert count_classes(dataset, 4).tolist() == [100, 0, 30, 0]
    assert count_classes(select_subset(dataset, np.array([0, 128, 129])), 4).tolist() == [1, 0, 2, 0]
