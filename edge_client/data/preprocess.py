"""Decodes a client's data files into flat arrays, and assigns each sample to a split."""

import os
import struct
from array import array
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edge_client.data.datasets import IndexableArray, hash_sample
from edge_client.data.disk_array import open_array
from edge_client.data.extreme_values import report_extreme_values
from edge_client.data.recordings import WindowPositionRecorder
from edge_client.data.sample_names import NAME_OFFSETS_FILE, NAMES_FILE, SampleNames, get_name_prefix
from edge_client.data.split import split_dataset
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.readers.limits import MAX_SAMPLES
from fedbn.readers.load_report import LoadReport

INPUTS_FILE = "inputs.bin"
TARGETS_FILE = "targets.bin"
TRAIN_INDICES_FILE = "train.bin"
TEST_INDICES_FILE = "test.bin"
DIGESTS_FILE = "digests.bin"
WINDOW_POSITIONS_FILE = "window-positions.bin"
OUTPUT_FILES = (
    *(INPUTS_FILE, TARGETS_FILE, TRAIN_INDICES_FILE, TEST_INDICES_FILE),
    *(DIGESTS_FILE, NAMES_FILE, NAME_OFFSETS_FILE, WINDOW_POSITIONS_FILE),
)
_SPLIT_CODES = {None: 0, "train": 1, "test": 2}
_UNLABELED = -1


class DecodeSummary(msgspec.Struct, frozen=True):
    is_labeled: bool
    labels_are_indices: bool
    warnings: list[str]
    measured_keys: dict[str, Any]


def decode_files(output_directory: Path, config: DataConfig, source: Path, files: list[Path]) -> DecodeSummary:
    """Decode `files`, found at `source`, and write `OUTPUT_FILES` to `output_directory`."""
    measured_keys = config.create_decoder().measure_keys(files)
    config = config.with_keys(measured_keys)
    decoder, storage_dtype = config.create_decoder(), config.get_modality().storage_dtype
    report, label_encoder = LoadReport(), decoder.create_label_encoder()
    placeholder_target = np.zeros(*config.get_task_type().get_target_spec(config.input_shape))
    # These arrays are the only per-sample state in memory: 21 bytes for each sample, and 8 more for a window.
    split_codes, class_indices, input_digests, sample_digests = array("b"), array("i"), array("Q"), array("Q")
    position_recorder = WindowPositionRecorder()
    unlabeled_reports = {"train": LoadReport(), "test": LoadReport()}
    name_prefix, name_offset = get_name_prefix(source), 0
    with (
        (output_directory / INPUTS_FILE).open("wb") as inputs_file,
        (output_directory / TARGETS_FILE).open("wb") as targets_file,
        (output_directory / NAMES_FILE).open("wb") as names_file,
        (output_directory / NAME_OFFSETS_FILE).open("wb") as name_offsets_file,
    ):
        name_offsets_file.write(struct.pack("q", name_offset))
        for location, input_array, target, split, origin in decoder.read_training_samples(source, files, report):
            if len(split_codes) == MAX_SAMPLES:
                raise FedbnError(f"{source} exceeds the limit of {MAX_SAMPLES:,} samples: use a subset")
            if target is None:
                class_index, target_array = _UNLABELED, placeholder_target
                unlabeled_reports[split or "train"].add_warning("samples without a label were skipped", location)
            elif isinstance(target, str):
                class_index = label_encoder.encode_label(target, location)
                target_array = np.array(class_index, np.int64)
            else:
                class_index, target_array = 0, target
            input_array = input_array.astype(storage_dtype, copy=False)
            inputs_file.write(input_array.tobytes())
            targets_file.write(target_array.tobytes())
            name_offset += names_file.write(os.fsencode(location.removeprefix(name_prefix)))
            name_offsets_file.write(struct.pack("q", name_offset))
            split_codes.append(_SPLIT_CODES[split])
            class_indices.append(class_index)
            position_recorder.add_origin(origin)
            input_digests.append(hash_sample(input_array, None))
            sample_digests.append(hash_sample(input_array, None if target is None else target_array))
    label_encoder.check_first_index(str(source))
    positions = position_recorder.compute_positions(input_digests)
    (output_directory / WINDOW_POSITIONS_FILE).write_bytes(b"" if positions is None else positions.tobytes())

    is_test, has_label = np.array(split_codes) == _SPLIT_CODES["test"], np.array(class_indices) != _UNLABELED
    is_labeled = bool((has_label & ~is_test).any())
    train_indices = np.flatnonzero(has_label & ~is_test if is_labeled else ~is_test)
    test_indices = np.flatnonzero(has_label & is_test)
    _report_extreme_values(output_directory, config, source, has_label, report)
    warnings = report.format_warnings()
    if is_labeled:
        warnings += unlabeled_reports["train"].format_warnings()
    warnings += unlabeled_reports["test"].format_warnings()
    if len(train_indices) == 0:
        raise FedbnError("; ".join([f"{source} contains no training samples", *warnings, "check the data"]))
    if is_labeled and not any(split_codes):
        train_subset, test_subset = split_dataset(
            config,
            np.array(class_indices)[train_indices],
            np.array(input_digests)[train_indices],
            None if positions is None else positions[train_indices],
        )
        if overlap_count := len(train_indices) - len(train_subset) - len(test_subset):
            warnings.append(f"windows that can overlap the test windows were skipped ({overlap_count:,})")
        train_indices, test_indices = train_indices[train_subset], train_indices[test_subset]
    train_indices.tofile(output_directory / TRAIN_INDICES_FILE)
    test_indices.tofile(output_directory / TEST_INDICES_FILE)
    np.asarray(sample_digests)[np.concatenate([train_indices, test_indices])].tofile(output_directory / DIGESTS_FILE)
    if units := decoder.training_units.units:
        measured_keys["units"] = units
    return DecodeSummary(is_labeled, bool(label_encoder.uses_indices), warnings, measured_keys)


def open_decoded_arrays(directory: Path, config: DataConfig) -> tuple[IndexableArray, IndexableArray]:
    """Return the inputs and the targets of all samples that `decode_files` wrote to `directory`."""
    return (
        open_array(directory / INPUTS_FILE, config.input_shape, config.get_modality().storage_dtype),
        open_array(directory / TARGETS_FILE, *config.get_task_type().get_target_spec(config.input_shape)),
    )


def _report_extreme_values(
    directory: Path, config: DataConfig, source: Path, has_label: np.ndarray, report: LoadReport
) -> None:
    (inputs, targets), sample_names = open_decoded_arrays(directory, config), SampleNames(directory, source)
    report_extreme_values(inputs, np.arange(len(inputs)), config.get_modality().measurement_names, sample_names, report)
    report_extreme_values(targets, np.flatnonzero(has_label), config.targets, sample_names, report)
