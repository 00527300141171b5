"""Reads the sample with a drafted task, through the code that a device uses."""

import math
from collections import defaultdict
from itertools import islice
from pathlib import Path

from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.readers.load_report import LoadReport

_MAX_FILES = 40
_MIN_FILES_PER_GROUP = 3
_MAX_INPUT_VALUES = 100_000


def verify_sample(
    config: DataConfig, data_path: Path, files: list[Path], directory_labels: dict[Path, str], report: LoadReport
) -> int:
    """Read a bounded part of `files` that covers each class directory and file type, and return the sample count.

    Raises:
        FedbnError: A device would reject the data, read no labeled sample, or lose or confuse a class directory.
    """
    files = _select_files(files, directory_labels)
    decoder = config.with_keys(config.create_decoder().measure_keys(files)).create_decoder()
    max_samples_per_file = 1 + _MAX_INPUT_VALUES // (math.prod(config.input_shape) * len(files))
    label_encoder = decoder.create_label_encoder()
    unread_labels, sample_count = set(directory_labels.values()), 0
    for file in files:
        for sample in islice(decoder.read_training_samples(data_path, [file], report), max_samples_per_file):
            if sample.target is None:
                report.add_warning("samples without a label were skipped", sample.location)
                continue
            sample_count += 1
            if not isinstance(sample.target, str):
                continue
            class_index = label_encoder.encode_label(sample.target, sample.location)
            if label := directory_labels.get(file):
                if class_index != label_encoder.encode_label(label, str(file)):
                    raise FedbnError(f"{file} would get the class {sample.target!r}, not {label!r}: move it")
                unread_labels.discard(label)
    if unread_labels or not sample_count:
        subject = f"sample of the class {min(unread_labels)!r}" if unread_labels else "labeled sample"
        raise FedbnError(
            "; ".join([f"{data_path} has no readable {subject}", *report.format_warnings(), "check the data"])
        )
    return sample_count


def _select_files(files: list[Path], directory_labels: dict[Path, str]) -> list[Path]:
    groups = defaultdict(list)
    for file in files:
        groups[directory_labels.get(file), file.suffix.lower()].append(file)
    file_count = max(_MIN_FILES_PER_GROUP, _MAX_FILES // len(groups))
    return [file for group in groups.values() for file in group[:: math.ceil(len(group) / file_count)]]
