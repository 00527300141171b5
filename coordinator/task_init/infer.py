"""Detects the format of the path given to `init --data`, and infers and verifies its task."""

from collections import Counter
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from coordinator.task_init.anomalies import infer_anomaly_config
from coordinator.task_init.audio import add_audio_keys
from coordinator.task_init.csv_schema import infer_csv_config
from coordinator.task_init.detection import infer_detection_config
from coordinator.task_init.directories import assign_directory_labels, check_no_lost_class
from coordinator.task_init.images import add_image_keys, check_no_annotations, measure_image_shape
from coordinator.task_init.npz_schema import infer_npz_config
from coordinator.task_init.options import ANOMALY_REMEDY, InferredDataConfig, InitOptions
from coordinator.task_init.targets import MAX_TYPICAL_CLASS_COUNT, infer_classes, infer_next_word_config
from coordinator.task_init.text_length import infer_text_shape
from coordinator.task_init.verification import verify_sample
from fedbn.config.data import DataConfig
from fedbn.errors import FedbnError
from fedbn.models.registry import list_models
from fedbn.readers.annotations.yolo import CONFIG_SUFFIXES
from fedbn.readers.audio_file import AUDIO_SUFFIXES
from fedbn.readers.csv_reader import CSV_SUFFIXES, DELIMITERS
from fedbn.readers.files import list_data_files, read_lines
from fedbn.readers.image_file import IMAGE_SUFFIXES
from fedbn.readers.load_report import LoadReport
from fedbn.readers.numbers import parse_number
from fedbn.task import parse_task
from fedbn.task_types.anomaly_detection import AnomalyDetection
from fedbn.task_types.object_detection.task_type import ObjectDetection

_TEXT_SUFFIXES = (".txt",)
_SUFFIX_GROUPS = {
    suffix: group for group in (IMAGE_SUFFIXES, AUDIO_SUFFIXES, CSV_SUFFIXES, _TEXT_SUFFIXES) for suffix in group
}
_MIN_TABLE_ROWS = 5
_MAX_EXAMINED_LINES = 200


class Draft(NamedTuple):
    """An inferred task, with the number of samples that it was verified on and the readers' warnings about them."""

    inferred: InferredDataConfig
    config: DataConfig
    verified_sample_count: int
    warnings: list[str]

    @property
    def model_name(self) -> str:
        return str(self.inferred.other_tables.get("model", {}).get("name", list_models(self.config)[0]))


class _SampleFiles:
    """The files of the sample that have its main format."""

    def __init__(self, root: Path, class_level: int | None) -> None:
        self.root, self._class_level = root, class_level
        files = list_data_files(root, _SUFFIX_GROUPS, LoadReport())
        file_counts = Counter(_SUFFIX_GROUPS.get(file.suffix.lower()) for file in files)
        for suffixes in (IMAGE_SUFFIXES, AUDIO_SUFFIXES):  # each such file can have an annotation or a transcript
            file_counts[suffixes] *= 2
        self.suffixes = file_counts.most_common(1)[0][0]
        self.files = [file for file in files if _SUFFIX_GROUPS.get(file.suffix.lower()) == self.suffixes]
        self.directory_labels: dict[Path, str] = {}

    def find_directory_classes(self) -> dict[str, Any]:
        """Set `directory_labels`, and return the [data] keys for those classes, or nothing if there are none."""
        self.directory_labels = assign_directory_labels(self.root, self.files, self._class_level)
        if not self.directory_labels:
            return {}
        check_no_lost_class(self.root, self.directory_labels)
        return infer_classes(sorted(set(self.directory_labels.values())), self.root)


def draft_task(data_path: Path, options: InitOptions) -> Draft:
    """Infer a task from the file or directory `data_path`, and verify that a device reads that sample with it.

    Raises:
        FedbnError: The sample is ambiguous or unreadable, or contradicts `options`.
    """
    sample = _SampleFiles(data_path, options.class_level)
    inferred = _infer_config(sample, options)
    config = parse_task({"data": inferred.table, "model": {"name": "custom"}}, "the task for this sample").data
    for option_name, requested, actual in (
        ("--kind", options.modality, config.kind),
        ("--task-type", options.task_type, config.get_task_type().name),
    ):
        if requested not in (None, actual):
            raise FedbnError(
                f"{data_path} suits {option_name} {actual}, not {requested}: check the path and the options"
            )
    if sum(map(str.isdecimal, config.classes)) > MAX_TYPICAL_CLASS_COUNT and not options.task_type:
        inferred.notes.append("The target was interpreted as a class. If it is a number to predict, pass --target.")
    report = LoadReport()
    files = config.create_decoder().list_training_files(data_path, report)
    sample_count = verify_sample(config, data_path, files, sample.directory_labels, report)
    return Draft(inferred, config, sample_count, report.format_warnings())


def _infer_config(sample: _SampleFiles, options: InitOptions) -> InferredDataConfig:
    if options.task_type == ObjectDetection.name or sample.root.suffix.lower() in CONFIG_SUFFIXES:
        inferred = infer_detection_config(sample.root, is_requested=True)
        assert inferred is not None
        return inferred
    if options.task_type == AnomalyDetection.name:
        return infer_anomaly_config(sample.root, sample.files, options)
    if sample.suffixes == CSV_SUFFIXES:
        return infer_csv_config(sample.root, sample.files, sample.find_directory_classes, options)
    # For an .npz file, --label and --target select the task type, and their value is y_train.
    if replace(options, modality=None, task_type=None, class_level=None, label=None, target=None) != InitOptions():
        raise FedbnError(f"{sample.root} is not CSV data: omit --window, --header-line and the options for columns")
    if sample.root.is_file() and sample.root.suffix.lower() == ".npz":
        return infer_npz_config(sample.root, options)
    if sample.suffixes == IMAGE_SUFFIXES:
        return _infer_image_config(sample, options)
    if sample.suffixes == AUDIO_SUFFIXES:
        return _infer_audio_config(sample)
    if sample.suffixes != _TEXT_SUFFIXES:
        raise FedbnError(
            f"cannot detect the format of {sample.root}: "
            "pass a directory of images or of WAV or FLAC files, or an .npz, .csv or .txt file"
        )
    if not options.task_type and not options.modality:
        _check_not_tabular(sample.files[0])
    lines = chain.from_iterable(map(read_lines, sample.files))
    if options.task_type != "next_word" and (class_keys := sample.find_directory_classes()):
        return InferredDataConfig({"kind": "text"} | class_keys | infer_text_shape(lines))
    return infer_next_word_config(lines)


def _infer_image_config(sample: _SampleFiles, options: InitOptions) -> InferredDataConfig:
    if sample.root.is_dir() and not options.class_level:
        if not options.task_type and (inferred := infer_detection_config(sample.root, is_requested=False)):
            return inferred
        check_no_annotations(sample.root, sample.files)
    if not (class_keys := sample.find_directory_classes()):
        raise FedbnError(
            f"{sample.root} has no classes: put the images in two or more subdirectories, one per class, "
            + ANOMALY_REMEDY
        )
    inferred = InferredDataConfig(class_keys)
    add_image_keys(inferred, *measure_image_shape(sample.files))
    return inferred


def _infer_audio_config(sample: _SampleFiles) -> InferredDataConfig:
    if not (class_keys := sample.find_directory_classes()):
        raise FedbnError(
            f"{sample.root} has no classes: put the sounds in two or more subdirectories, one per class, "
            + ANOMALY_REMEDY
        )
    inferred = InferredDataConfig(class_keys)
    add_audio_keys(inferred, sample.files)
    return inferred


def _check_not_tabular(file: Path) -> None:
    """Raise `FedbnError` if the lines of the text `file` are delimited records or numbers instead of sentences."""
    lines = list(filter(None, map(str.strip, islice(read_lines(file), _MAX_EXAMINED_LINES))))
    # In a sentence, a space follows a comma or a semicolon.
    delimiter_counts = Counter(
        (delimiter, delimiter_count)
        for line in lines
        for delimiter in DELIMITERS
        if (delimiter_count := line.count(delimiter) - line.count(f"{delimiter} "))
    )
    record_count = sum(
        line.startswith("__label__") or all(parse_number(word) is not None for word in line.split()) for line in lines
    )
    if max([record_count, *delimiter_counts.values()]) >= max(_MIN_TABLE_ROWS, 0.9 * len(lines)):
        raise FedbnError(
            f"{file} has columns or numbers in its lines: save it as .csv with a header line, "
            "or pass --kind text if each whole line is a text"
        )
