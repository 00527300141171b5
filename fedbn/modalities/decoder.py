"""The base class of decoders. Training and prediction both read files through `Decoder.read_samples`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from fedbn.errors import FedbnError
from fedbn.readers.csv_reader import CSV_SUFFIXES, STANDARD_INPUT, CsvReader, Row
from fedbn.readers.files import (
    SPLIT_ALIASES,
    UnreadableFileError,
    assign_splits_and_labels,
    list_data_files,
    read_unchecked_lines,
)
from fedbn.readers.label_column import check_for_renamed_target
from fedbn.readers.load_report import ErrorHandler, LoadReport
from fedbn.readers.names import LabelEncoder
from fedbn.readers.npz import read_npy, read_npz_rows
from fedbn.readers.objects import convert_to_array
from fedbn.readers.units import ColumnUnits
from fedbn.task_types.base import DataTable, Target, TaskType

logger = logging.getLogger(__name__)

ChannelOrder = Literal["rgb", "bgr"]

LATEST_DECODER_VERSION = 2
_MAX_LISTED_ERRORS = 3


class WindowOrigin(NamedTuple):
    """The file that a window was cut from, and the index of the window's first value in it."""

    recording: Path
    start: int


class Sample(NamedTuple):
    """One decoded sample. `location` names its file and row. `target` and `split` are None if the data lacks them."""

    location: str
    input: np.ndarray
    target: Target | None = None
    split: str | None = None
    origin: WindowOrigin | None = None


class Decoder(ABC):
    """Converts files, streams and in-memory values to model inputs of `input_shape` and `input_dtype`."""

    suffixes: ClassVar[tuple[str, ...]]
    """The file suffixes to read from a directory."""

    def __init__(self, table: DataTable, task_type: TaskType, input_shape: tuple[int, ...], input_dtype: str) -> None:
        self.table = table
        self.task_type = task_type
        self.output_names = task_type.output_names
        self.input_shape = input_shape
        self.input_dtype = input_dtype
        self.version = table.get("decoder_version", 1)
        if self.version not in range(1, LATEST_DECODER_VERSION + 1):
            raise FedbnError(f"decoder_version is {self.version!r:.20}, expected 1 to {LATEST_DECODER_VERSION}")

    @cached_property
    def training_units(self) -> ColumnUnits:
        """The units of the CSV columns: those in `data.units`, and those of the training samples read so far."""
        return ColumnUnits(self.table.get("units", {}), for_training=True)

    def create_label_encoder(self) -> LabelEncoder:
        return LabelEncoder(self.table["classes"], self.table.get("first_class_index") if self.version > 1 else 0)

    def read_path(self, path: str | Path, on_error: ErrorHandler | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the location and the input of each sample in the file or directory `path`, in file name order.

        An invalid sample or file is skipped, and its error is passed to `on_error` immediately. Without `on_error`,
        one `FedbnError` reports all of them after the last sample.
        """

        def read_files(report: LoadReport) -> Iterator[Sample]:
            return self._read_for_prediction(list_data_files(Path(path), self.suffixes, report), report)

        return self._iter_inputs(read_files, str(path), on_error)

    def read_lines(
        self, lines: Iterable[str], on_error: ErrorHandler | None = None
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Like `read_path`, as `lines` arrive. They are image paths, CSV rows after a header, or texts."""
        return self._iter_inputs(
            lambda report: self._decode_lines(lines, STANDARD_INPUT, report, False), STANDARD_INPUT, on_error
        )

    def convert_sample(
        self, sample: Any, *, channel_order: ChannelOrder = "rgb", for_training: bool = False
    ) -> np.ndarray:
        """Return the input for an in-memory `sample`: a Pillow image, an array, a tensor, named columns, or a text.

        Named columns are a mapping, a named tuple, a structured array or a pandas object. `channel_order` is the order
        of the colors in an image array; OpenCV's is "bgr".
        """
        if channel_order not in ("rgb", "bgr"):
            raise FedbnError(f"channel_order must be 'rgb' or 'bgr', not {channel_order!r:.60}")
        return np.require(self._decode_object(sample, channel_order, for_training), self.input_dtype, "C")

    def list_training_files(self, source: Path, report: LoadReport) -> list[Path]:
        """Return every file that the training samples at `source` depend on."""
        return list_data_files(source, self.suffixes, report)

    def measure_keys(self, files: Sequence[Path]) -> dict[str, Any]:
        """Return the [data] keys that must be measured on the training `files` before they can be decoded."""
        return {}

    def measure_object_keys(self, samples: Iterable[Any]) -> dict[str, Any]:
        """Like `measure_keys`, for in-memory `samples`."""
        return {}

    def read_training_samples(self, source: Path, files: list[Path], report: LoadReport) -> Iterator[Sample]:
        """Yield the samples in `files`, which were found at `source`.

        A split directory overrides a sample's own split, and a class directory supplies a missing label.
        """
        task_type = self.task_type
        files = [file for file in files if not task_type.is_ignored_file(Path(*file.parts[len(source.parts) :]))]
        labeled_files = list(assign_splits_and_labels(source, files, is_class=task_type.is_known_label))
        has_known_directory = any(label and task_type.is_known_label(label) for _, _, label in labeled_files)
        for file, split, directory_label in labeled_files:
            default_target = task_type.get_default_target(directory_label, has_known_directory=has_known_directory)
            is_labeled = False
            try:
                for sample in self.read_samples(file, report, for_training=True):
                    target = default_target if sample.target is None else sample.target
                    is_labeled |= target is not None
                    yield sample._replace(target=target, split=split or sample.split)
            except UnreadableFileError as error:
                report.add_warning("corrupt files were skipped", str(error))
            if not is_labeled and file.suffix.lower() in CSV_SUFFIXES and self.task_type.target_columns:
                check_for_renamed_target(
                    file,
                    self.table["features"] or [self.table["text"]],
                    [self.table["split"], self.table["recording"]],
                    self.task_type.target_columns,
                    self.table["classes"],
                )

    def read_samples(self, file: Path, report: LoadReport, *, for_training: bool) -> Iterator[Sample]:
        """Yield the samples in `file`. Their targets and splits are read only if `for_training`."""
        suffix = file.suffix.lower()
        if suffix == ".npz":
            yield from self._decode_npz(file, report, for_training)
        elif suffix == ".npy":
            yield Sample(str(file), self._decode_array(read_npy(file), str(file)))
        else:
            yield from self._decode_file(file, report, for_training)

    @abstractmethod
    def _decode_lines(
        self, lines: Iterable[str], source: str, report: LoadReport, for_training: bool
    ) -> Iterator[Sample]:
        """Yield the samples in `lines`, which come from the file or stream named `source`."""

    @abstractmethod
    def _decode_array(self, array: np.ndarray, location: str) -> np.ndarray:
        """Validate one sample's `array` and return it as an input."""

    def _decode_training_array(self, array: np.ndarray, location: str) -> np.ndarray:
        """Like `_decode_array`, for an array that `measure_keys` has examined."""
        return self._decode_array(array, location)

    def _decode_file(self, file: Path, report: LoadReport, for_training: bool) -> Iterator[Sample]:
        """Yield the samples in a `file` that is not in a NumPy format."""
        return self._decode_lines(read_unchecked_lines(file), str(file), report, for_training)

    def _decode_npz(self, file: Path, report: LoadReport, for_training: bool) -> Iterator[Sample]:
        default_split = "train" if self.version == 1 else None
        decode_array = self._decode_training_array if for_training else self._decode_array
        for location, split, array, value in read_npz_rows(file, for_training=for_training):
            try:
                input_array = decode_array(array, location)
            except FedbnError as error:
                report.reject_sample(error)
                continue
            target = None if value is None else self.task_type.parse_array_target(value, self.input_shape, location)
            yield Sample(location, input_array, target, split or default_split)

    def _decode_object(self, sample: Any, channel_order: ChannelOrder, for_training: bool) -> np.ndarray:
        return self._decode_array(convert_to_array(sample), "the sample")

    def _convert_to_float32(self, array: np.ndarray, location: str, *, allow_nan: bool = False) -> np.ndarray:
        """Return `array` as float32, after checking that it is numeric, finite and of `input_shape`."""
        if array.shape != self.input_shape or array.dtype.kind not in "biuf":
            raise FedbnError(
                f"{location} is {array.dtype}{list(array.shape)}, but the task takes numbers of shape "
                f"{list(self.input_shape)}: change the data or the task's [data] table"
            )
        with np.errstate(over="ignore"):
            values = array.astype(np.float32)
        if np.isinf(values).any() if allow_nan else not np.isfinite(values).all():
            raise FedbnError(
                f"{location} contains {'' if allow_nan else 'NaN or '}infinite values: correct or remove it"
            )
        return values

    def _read_for_prediction(self, files: Iterable[Path], report: LoadReport) -> Iterator[Sample]:
        for file in files:
            try:
                yield from self.read_samples(file, report, for_training=False)
            except FedbnError as error:
                report.reject_sample(error)
            except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
                report.reject_sample(FedbnError(f"cannot read {file}: {error.strerror}"))

    def _iter_inputs(
        self, read_samples: Callable[[LoadReport], Iterable[Sample]], source: str, on_error: ErrorHandler | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        messages: list[str] = []

        def record_error(error: FedbnError) -> None:
            if len(messages) < _MAX_LISTED_ERRORS:
                messages.append(str(error))

        report, sample = LoadReport(on_error or record_error), None
        for sample in read_samples(report):
            yield sample.location, np.require(sample.input, self.input_dtype, "C")
        if sample is None and not report.rejected_count and source != STANDARD_INPUT:
            raise FedbnError("; ".join([f"{source} contains no samples", *report.format_warnings(), "check the file"]))
        for warning in report.format_warnings():
            logger.warning("Note: %s", warning)
        if len(messages) > 1:
            raise FedbnError(f"{report.rejected_count:,} inputs could not be read: {'; '.join(messages)}")
        if messages:
            raise FedbnError(messages[0])

    def _get_units(self, for_training: bool) -> ColumnUnits:
        return self.training_units if for_training else ColumnUnits(self.table.get("units", {}), for_training=False)

    def _create_csv_reader(
        self,
        lines: Iterable[str],
        source: str,
        report: LoadReport,
        for_training: bool,
        required_columns: Sequence[str],
        optional_columns: Sequence[str] = (),
        numeric_columns: Sequence[str] = (),
    ) -> CsvReader:
        """Return a reader of the given input columns and, if `for_training`, of the target and split columns."""
        target_columns = self.task_type.target_columns
        if for_training:
            optional_columns = [*optional_columns, *target_columns, self.table["split"]]
        if self.task_type.has_continuous_targets:
            # In prediction too, because their cells are evidence of the decimal mark and of summary rows.
            optional_columns = [*optional_columns, *target_columns]
            numeric_columns = [*numeric_columns, *target_columns]
        units = self._get_units(for_training)
        reader = CsvReader(lines, source, report, required_columns, optional_columns, numeric_columns, units)
        if for_training:
            reader.check_column_spelling(target_columns)
        return reader

    def _parse_row_split(self, reader: CsvReader, row: Row) -> str | None:
        column = self.table["split"]
        if column not in row:
            return None
        split = SPLIT_ALIASES.get(row[column].strip().casefold())
        if split is None:
            raise reader.make_cell_error(
                column, row[column], "is neither train nor test: correct it, or rename the column"
            )
        return split
