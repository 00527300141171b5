"""Adapts a map-style PyTorch dataset to `BatchDataset`. Items are fetched on demand, so it can be of any size."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np

from edge_client.data.dataset_metadata import (
    find_source_dataset,
    get_class_names,
    get_column_names,
    get_wrapped_class_names,
)
from edge_client.data.datasets import Batch, hash_sample
from fedbn.config.data import DataConfig
from fedbn.errors import DataError, FedbnError
from fedbn.readers.names import NameIndex, normalize_name
from fedbn.readers.objects import convert_to_array, convert_to_scalar, get_named_columns, select_columns

_INPUT_KEYS = ("image", "img", "pixel values", "input", "inputs", "features", "x")
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")
_DETERMINISM_PROBE_COUNT = 16


class TorchDatasetAdapter:
    """Accepts items that are (input, target) pairs, mappings of an input and a target, or inputs.

    A numeric label is an index into the dataset's own class names or, if it declares none, into the task's.
    Every failure is a `DataError`.
    """

    def __init__(self, config: DataConfig, dataset: Any) -> None:
        if not isinstance(dataset, Sized) or not hasattr(dataset, "__getitem__") or isinstance(dataset, Mapping):
            raise DataError(
                f"cannot load data from a {type(dataset).__name__}: pass a path, or a Dataset with a length"
            )
        if len(dataset) == 0:
            raise DataError("the dataset contains no samples: check the data")
        self._dataset: Any = dataset
        self._config = config
        self.decoder = config.create_decoder()
        self._label_encoder = self.decoder.create_label_encoder()
        self._class_maps: dict[int, dict[int, str]] = {}
        self._classes = NameIndex(config.classes)
        self._unmapped_labels: set[int] = set()
        self._has_targets = self._fetch_item(0)[1] is not None
        self._default_target = self.decoder.task_type.get_default_target(None, has_known_directory=False)
        self.is_labeled = self._has_targets or self._default_target is not None

    def __len__(self) -> int:
        return len(self._dataset)

    def get_batch(self, indices: np.ndarray) -> Batch:
        inputs, targets = zip(*map(self._decode_item, indices.tolist()), strict=True)
        return np.stack(inputs), np.stack(targets) if self.is_labeled else None

    def iter_raw_inputs(self) -> Iterator[Any]:
        return (self._fetch_item(index)[0] for index in range(len(self)))

    def validate_and_hash(self) -> np.ndarray:
        """Decode every item, and return its `hash_sample`. Inputs that are randomly augmented are not hashed."""
        is_deterministic = all(
            np.array_equal(self._decode_item(index)[0], self._decode_item(index)[0], equal_nan=True)
            for index in range(min(len(self), _DETERMINISM_PROBE_COUNT))
        )
        digests = np.empty(len(self), np.uint64)
        for index in range(len(self)):
            input_array, target = self._decode_item(index)
            digests[index] = hash_sample(input_array if is_deterministic else np.array(index), target)
        self._check_numeric_classes()
        return digests

    def _fetch_item(self, index: int) -> tuple[Any, Any]:
        """Return the raw input and the raw target, or None, of item `index`."""
        try:
            item = self._dataset[index]
        except MemoryError:
            raise
        except Exception as error:
            raise DataError(f"item {index} of the dataset raised {type(error).__name__}: {error}") from error
        try:
            return self._split_item(item)
        except FedbnError as error:
            raise DataError(f"item {index} of the dataset: {error}") from error

    def _split_item(self, item: Any) -> tuple[Any, Any]:
        columns = get_named_columns(item)
        if columns is not None and (named_parts := self._split_columns(columns)):
            return named_parts
        if columns is not None and not isinstance(item, tuple):
            raise FedbnError(
                f"it is a {type(item).__name__} with the keys {list(columns)[:6]}: return (input, target), or a dict "
                "with the keys 'input' and 'label'"
            )
        elements = item if isinstance(item, tuple | list) else (item,)
        if len(elements) not in (1, 2):
            raise FedbnError(f"it has {len(elements)} elements: return (input, target), or only the input")
        return elements[0], elements[1] if len(elements) == 2 else None

    def _split_columns(self, columns: dict[str, Any]) -> tuple[Any, Any] | None:
        """Return the input and the target in `columns`, or None if their names do not identify them."""
        input_keys = list(map(normalize_name, self._config.get_modality().input_columns))
        if input_keys and set(input_keys) <= columns.keys():
            raw_input: Any = columns
        elif input_keys := [key for key in _INPUT_KEYS if key in columns][:1]:
            raw_input = columns[input_keys[0]]
        else:
            return None
        other_keys = columns.keys() - set(input_keys)
        target_keys = list(map(normalize_name, self.decoder.task_type.target_columns))
        if len(target_keys) > 1 and set(target_keys) <= other_keys:
            return raw_input, columns
        if target_key := next((key for key in (*target_keys, *_TARGET_KEYS) if key in other_keys), None):
            return raw_input, columns[target_key]
        return None if other_keys else (raw_input, None)

    def _decode_item(self, index: int) -> tuple[np.ndarray, Any]:
        (raw_input, raw_target), location = self._fetch_item(index), f"item {index} of the dataset"
        if (raw_target is not None) != self._has_targets:
            raise DataError(f"{location} has {'no' if self._has_targets else 'a'} target, unlike item 0: correct it")
        source = find_source_dataset(self._dataset, index)
        try:
            input_array = self.decoder.convert_sample(self._name_columns(raw_input, source), for_training=True)
            target = self._encode_target(raw_target, source, location) if self._has_targets else self._default_target
            return input_array, target
        except FedbnError as error:
            raise DataError(f"{location}: {str(error).removeprefix(f'{location}: ')}") from error
        except OSError as error:  # Pillow reads a file only when its pixels are needed
            raise DataError(f"{location} raised {type(error).__name__}: {error}") from error

    def _name_columns(self, raw_input: Any, source: Any) -> Any:
        """Return `raw_input` as a mapping if `source` declares that it has the task's features, in any order."""
        features = self._config.features
        if not features or not (column_names := get_column_names(source)) or get_named_columns(raw_input) is not None:
            return raw_input
        has_features = set(map(normalize_name, features)) <= set(map(normalize_name, column_names))
        if has_features and convert_to_array(raw_input).shape[:1] == (len(column_names),):
            return dict(zip(column_names, raw_input, strict=True))
        return raw_input

    def _encode_target(self, value: Any, source: Any, location: str) -> np.ndarray | np.int64:
        task_type = self.decoder.task_type
        if (columns := get_named_columns(value)) is not None:
            value = list(map(convert_to_scalar, select_columns(columns, task_type.target_columns)))
        array = convert_to_array(value)
        if task_type.detects_anomalies and array.size == 1 and (own_names := get_class_names(source)):
            array = np.array(own_names.get(array.item(), array.item()))
        target = task_type.parse_array_target(array, self.decoder.input_shape, location)
        if not isinstance(target, str):
            return target
        if array.dtype.kind in "US" or isinstance(array.item(), str):
            return np.int64(self._label_encoder.encode_label(target, location))
        if id(source) not in self._class_maps:
            self._class_maps[id(source)] = self._get_class_map(source)
        class_names = self._class_maps[id(source)]
        valid_labels = class_names or range(len(self._config.classes))
        if not (float(target).is_integer() and (label := int(float(target))) in valid_labels):
            raise FedbnError(f"the label {target} is not a class index from {min(valid_labels)} to {max(valid_labels)}")
        if not class_names:
            self._unmapped_labels.add(label)
            return np.int64(label)
        return np.int64(self._label_encoder.encode_label(class_names[label], location))

    def _get_class_map(self, source: Any) -> dict[int, str]:
        """Return the class name of each label of `source`. It is empty if labels are indices of the task's classes."""
        classes, own_names = self._config.classes, get_class_names(source)
        class_names = own_names or get_wrapped_class_names(source)
        if self.decoder.version == 1 or not class_names:
            first_index = self._config.first_class_index
            return {} if first_index is None else dict(enumerate(classes, first_index))
        has_unnamed_classes = classes == [str(index) for index in range(len(class_names))]
        if has_unnamed_classes and all(self._classes.find_index(name) is None for name in class_names.values()):
            return {}
        is_renumbered = not own_names or getattr(source, "target_transform", None) is not None
        if is_renumbered and any(self._classes.find_index(name) != index for index, name in class_names.items()):
            raise FedbnError(
                f"the classes {list(class_names.values())[:6]} differ from the task's, and a wrapper or a "
                "target_transform may renumber them: return class names as labels"
            )
        return class_names

    def _check_numeric_classes(self) -> None:
        """Raise `DataError` if every label is both an index and the name of a class, and the two differ."""
        indices_by_name = {label: self._classes.find_index(str(label)) for label in self._unmapped_labels}
        is_ambiguous = None not in indices_by_name.values() and any(a != b for a, b in indices_by_name.items())
        if is_ambiguous and self.decoder.version > 1:
            raise DataError(
                f"the dataset's labels {sorted(indices_by_name)[:6]} can be class indices or class names: "
                "return each label as a string, or set first_class_index = 0 in [data]"
            )
