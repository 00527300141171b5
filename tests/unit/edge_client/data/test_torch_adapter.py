from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset, TensorDataset

from edge_client.data.load import load_data
from fedbn.config.data import DataConfig
from fedbn.errors import DataError
from tests.support.data_loading import ONE_FEATURE_TABLE, get_load_error, load_training_arrays, read_all_arrays

TABLE = {"kind": "table", "features": ["x"], "classes": ["bar", "dot", "ring"]}
IMAGE_TABLE = {"kind": "image", "shape": [1, 1, 1], "classes": TABLE["classes"]}
PIXEL = Image.new("L", (1, 1), 7)


class ListDataset(Dataset):
    """Returns `items`, or raises those that are exceptions. `attributes` are its metadata."""

    def __init__(self, items, **attributes):
        self.items = items
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        if isinstance(self.items[index], Exception):
            raise self.items[index]
        return self.items[index]


def make_two_class_dataset(**attributes):
    return ListDataset([([0], 0), ([1], 1)], **attributes)


def test_adapter_accepts_class_indices_names_or_no_labels():
    x, numeric_class_table = (
        torch.tensor([[1.0], [2.0]], dtype=torch.float64),
        ONE_FEATURE_TABLE | {"classes": ["1", "2"]},
    )
    inputs, labels = load_training_arrays(numeric_class_table, TensorDataset(x, torch.tensor([1, 0])))
    assert inputs.dtype == np.float32 and inputs.tolist() == [[1], [2]] and labels.tolist() == [1, 0]
    assert load_training_arrays(ONE_FEATURE_TABLE, [({"x": 5}, "Rare")])[1].tolist() == [1]
    assert load_training_arrays(ONE_FEATURE_TABLE, TensorDataset(x))[1] is None
    assert len(load_data(DataConfig(**ONE_FEATURE_TABLE), (TensorDataset(x), [([1], 0)])).test) == 1


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ([], "contains no samples"),
        (iter([]), "a Dataset with a length"),
        ([([1, 2], 0)], "item 0 of the dataset: the sample is int64[2]"),
        ([([1], 2)], "the label 2 is not a class index"),
        ([([1], 0, 0)], "has 3 elements"),
    ],
)
def test_adapter_rejects_invalid_dataset(dataset, expected):
    assert expected in get_load_error(ONE_FEATURE_TABLE, dataset)


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (make_two_class_dataset(classes=["dot", "ring"], class_to_idx={"dot": 0, "ring": 1}), [1, 2]),
        (make_two_class_dataset(class_to_idx={"Ring": 0, "bar": 1}), [2, 0]),
        (make_two_class_dataset(classes=np.array(["ring", "dot"])), [2, 1]),
        (make_two_class_dataset(features={"label": SimpleNamespace(names=["ring", "bar"])}), [2, 0]),
        (Subset(make_two_class_dataset(classes=["dot", "ring"]), [1]), [2]),
        (
            make_two_class_dataset(classes=["dot", "ring"]) + make_two_class_dataset(classes=["bar", "ring"]),
            [1, 2, 0, 2],
        ),
    ],
)
def test_labels_are_mapped_through_dataset_class_names(dataset, expected):
    assert load_training_arrays(TABLE, dataset)[1].tolist() == expected


@pytest.mark.parametrize(
    ("table", "dataset", "expected"),
    [
        (TABLE, make_two_class_dataset(classes=["dot", "cat"]), "'cat' is not one of the task's classes"),
        (TABLE, make_two_class_dataset(classes=["dot", "ring"], target_transform=abs), "may renumber"),
        (TABLE, make_two_class_dataset(dataset=ListDataset([], classes=["dot", "ring"])), "may renumber"),
        (TABLE | {"classes": [1, 2, 3]}, [([0], 1), ([0], 2)], "can be class indices or class names"),
        (IMAGE_TABLE, [{"photo": PIXEL, "shape": 1}], "dict with the keys ['photo', 'shape']: return (input, target)"),
        (IMAGE_TABLE, [{"image": PIXEL, "shape": 1}], "return (input, target)"),
        (TABLE, [([0],), ([0], 1)], "item 1 of the dataset has a target, unlike item 0"),
    ],
)
def test_ambiguous_labels_are_rejected(table, dataset, expected):
    assert expected in get_load_error(table, dataset)


@pytest.mark.parametrize(
    ("table", "item", "expected_target"),
    [
        (IMAGE_TABLE, {"image": PIXEL, "label": 2}, 2),
        (IMAGE_TABLE, {"id": 5, "img": PIXEL, "target": "dot"}, 1),
        (IMAGE_TABLE, namedtuple("Item", "label image")(2, PIXEL), 2),
        (TABLE, {"label": "ring", "x": 7}, 2),
        (TABLE, {"features": torch.tensor([7]), "y": torch.tensor(1)}, 1),
        (TABLE | {"classes": [], "targets": ["low", "high"]}, ([7], {"high": 9, "low": 1}), [1, 9]),
    ],
)
def test_mapping_items_are_read_by_key(table, item, expected_target):
    inputs, targets = load_training_arrays(table, [item])
    assert inputs.ravel().tolist() == [7] and targets.tolist() == [expected_target]


def test_columns_are_ordered_by_dataset_feature_names():
    dataset = ListDataset([(torch.tensor([1, 2]), 0)], feature_names=["b", "a"])
    assert load_training_arrays(TABLE | {"features": ["a", "b"]}, dataset)[0].tolist() == [[2, 1]]


@pytest.mark.parametrize("error", [OSError("truncated"), KeyError("id"), RuntimeError("out of memory"), IndexError(3)])
def test_failing_item_raises_data_error_at_load_and_during_training(error):
    dataset = ListDataset([([0], 0)] * 30)
    train = load_data(DataConfig(**TABLE), dataset).train
    dataset.items[20] = error
    for read in (lambda: read_all_arrays(train), lambda: load_data(DataConfig(**TABLE), dataset)):
        with pytest.raises(DataError, match=f"item 20 of the dataset raised {type(error).__name__}"):
            read()


def test_fingerprint_depends_on_content_but_not_on_random_augmentation():
    class NoisyDataset(ListDataset):
        def __getitem__(self, index):
            return torch.rand(1), self.items[index]

    def get_fingerprint(dataset):
        return load_data(DataConfig(**TABLE), dataset).fingerprint

    assert get_fingerprint([([1], 0)]) == get_fingerprint([([1], 0)]) != get_fingerprint([([2], 0)])
    assert (
        get_fingerprint(NoisyDataset([0])) == get_fingerprint(NoisyDataset([0])) != get_fingerprint(NoisyDataset([1]))
    )
