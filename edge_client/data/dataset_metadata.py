"""Reads what a Python dataset declares about itself: its class names and its column names."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

_COLUMN_NAME_ATTRIBUTES = ("feature_names", "channel_names", "columns")
_WRAPPED_DATASET_ATTRIBUTES = ("dataset", "subset", "base_dataset", "base")


def find_source_dataset(dataset: Any, index: int) -> Any:
    """Return the dataset that supplies item `index`, through any `Subset` and `ConcatDataset`."""
    while not get_class_names(dataset):
        if hasattr(dataset, "cumulative_sizes") and hasattr(dataset, "datasets"):
            dataset_index = bisect_right(dataset.cumulative_sizes, index)
            dataset, index = (
                dataset.datasets[dataset_index],
                index - (dataset.cumulative_sizes[dataset_index - 1] if dataset_index else 0),
            )
        elif hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        else:
            break
    return dataset


def get_class_names(dataset: Any) -> dict[int, str]:
    """Return the class name of each integer label, as torchvision and Hugging Face datasets declare it."""
    if isinstance(class_to_index := getattr(dataset, "class_to_idx", None), Mapping):
        return {int(index): str(name) for name, index in class_to_index.items()}
    features = getattr(dataset, "features", None)
    candidates = [getattr(dataset, attribute, None) for attribute in ("classes", "class_names", "target_names")]
    if isinstance(features, Mapping):
        candidates += [getattr(features[key], "names", None) for key in ("label", "labels") if key in features]
    return dict(enumerate(next(filter(None, map(_get_strings, candidates)), [])))


def get_wrapped_class_names(dataset: Any) -> dict[int, str]:
    """Return the class names of a dataset that `dataset` wraps. The wrapper may or may not renumber the labels."""
    for attribute in _WRAPPED_DATASET_ATTRIBUTES:
        if (inner := getattr(dataset, attribute, dataset)) is not dataset:
            return get_class_names(inner) or get_wrapped_class_names(inner)
    return {}


def get_column_names(dataset: Any) -> Sequence[str]:
    """Return the name of each index on the first axis of an input, or an empty list."""
    return next(filter(None, (_get_strings(getattr(dataset, name, None)) for name in _COLUMN_NAME_ATTRIBUTES)), [])


def _get_strings(value: Any) -> list[str]:
    values = value.tolist() if hasattr(value, "tolist") else value
    return list(values) if isinstance(values, list | tuple) and all(isinstance(item, str) for item in values) else []
